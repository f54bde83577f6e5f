"""Carrying the series to another release."""

from graft_tool import aliases

__getattr__ = aliases.released_names(__name__)
