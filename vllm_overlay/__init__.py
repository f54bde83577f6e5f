"""Graft's features. Upstream's modules import this package, so it imports nothing heavy."""
