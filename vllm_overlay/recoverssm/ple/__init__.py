"""Qwen4Exp's PLE layer: a conv state only."""
