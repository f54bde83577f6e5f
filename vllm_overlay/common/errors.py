"""Errors that more than one feature raises. This module imports nothing."""


class WeightsError(RuntimeError):
    """The model's weights or scales cannot be served."""
