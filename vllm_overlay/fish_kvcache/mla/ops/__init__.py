"""MLA decode kernels, their schedule, and the reference that they must equal."""
