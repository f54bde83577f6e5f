"""The patch series: one patch, the listing, and applying them."""

from graft_tool import aliases

__getattr__ = aliases.released_names(__name__)
