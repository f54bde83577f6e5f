"""vLLM's copy of the block in which a prefix hit ends, on its own views of a cache."""

import numpy as np
import pytest
import torch
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheTensor, create_kv_cache_views
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import _block_copy_runs

BLOCKS = 3


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC"])
def test_a_page_is_one_run(layout):
    """The kernel's grid is the count of runs times the longest, which is a whole state."""
    spec = AttentionSpec(block_size=576, num_kv_heads=4, head_size=256, dtype=torch.bfloat16)
    page = spec.page_size_bytes
    raw = torch.empty(2 * BLOCKS * page, dtype=torch.int8)
    tensor = KVCacheTensor(len(raw), ["0", "1"], BLOCKS * page, page)
    _, view = create_kv_cache_views(raw, spec, BLOCKS, KVCacheLayout[layout], tensor)
    runs = _block_copy_runs(view.unflatten(0, (BLOCKS, 1)), np.array([[2], [0]]))
    assert runs.tolist() == [[view[2].data_ptr()], [view[0].data_ptr()], [page]]
