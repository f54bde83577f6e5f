"""Split-KV attention on any format of page: the metadata builder here, the kernels in `ops`."""
