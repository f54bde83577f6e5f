"""A mixed batch as a prefill kernel must see it: with no work for the decodes."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_reqs", "max_query_len"])
def _prefill_view_kernel(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor, num_reqs: tl.tensor, max_query_len: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    req = tl.arange(0, BLOCK)
    start = tl.load(query_start_loc_ptr + tl.minimum(req, num_reqs))
    query_len = tl.load(query_start_loc_ptr + tl.minimum(req + 1, num_reqs)) - start
    seq_len = tl.load(seq_lens_ptr + req, mask=req < num_reqs, other=0)
    is_prefill = query_len > max_query_len
    first = tl.min(tl.where(is_prefill, start, tl.max(start)))
    tl.store(starts_ptr + req, tl.maximum(start, first), mask=req <= num_reqs)
    tl.store(lengths_ptr + req, tl.where(is_prefill, seq_len, query_len), mask=req < num_reqs)


class PrefillView:
    """Two stand-ins for the batch's tensors, of which a prefill kernel takes one."""

    def __init__(self, max_num_seqs: int, max_decode_len: int, device: torch.device) -> None:
        # The decodes before the first prefill are empty, as padding is. vLLM puts none later, and
        # both kernels would run one that came later.
        self.query_start_loc = torch.empty(max_num_seqs + 1, dtype=torch.int32, device=device)
        # For a kernel that needs a request for every token: decodes have no context.
        self.seq_lens = torch.empty(max_num_seqs, dtype=torch.int32, device=device)
        self.max_decode_len = max_decode_len

    def refresh(self, query_start_loc: torch.Tensor, seq_lens: torch.Tensor) -> None:
        _prefill_view_kernel[(1,)](
            query_start_loc, seq_lens, self.query_start_loc, self.seq_lens, len(seq_lens),
            self.max_decode_len, BLOCK=triton.next_power_of_2(len(self.query_start_loc)),
        )  # fmt: skip
