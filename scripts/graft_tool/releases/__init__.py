"""Upstream's releases: the pins, the sdist, the index and downloads."""
