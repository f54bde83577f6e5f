"""The gated short conv of LFM2: a conv state only."""
