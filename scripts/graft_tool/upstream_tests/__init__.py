"""Upstream's own tests for the modules that we patch, on stock and then on our build."""
