"""The warp-specialised kernels on coded pages. See `common.attention.ops.hopper`."""
