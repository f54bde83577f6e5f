"""The patch and build tool. Outside names/, it needs git and the standard library only."""
