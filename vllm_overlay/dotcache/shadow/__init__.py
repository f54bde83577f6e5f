"""Shadow mode: exact answers are served, and DotCache's errors are measured beside them."""
