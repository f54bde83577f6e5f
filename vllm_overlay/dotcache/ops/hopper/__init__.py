"""The kernels for many query rows on coded pages. See `common.attention.ops.hopper`."""
