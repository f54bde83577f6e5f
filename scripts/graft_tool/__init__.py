"""The patch and build tool. Outside names/, it needs git and the standard library only."""

from graft_tool import aliases

aliases.install()
