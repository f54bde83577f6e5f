"""A mixed batch as the prefill kernel must see it: with no work for the decode rows."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows", "most_queries"])
def _prefill_rows_kernel(
    query_start_loc_ptr: tl.tensor, seq_lens_ptr: tl.tensor, starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor, rows: tl.tensor, most_queries: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, BLOCK)
    start = tl.load(query_start_loc_ptr + tl.minimum(row, rows))
    queries = tl.load(query_start_loc_ptr + tl.minimum(row + 1, rows)) - start
    length = tl.load(seq_lens_ptr + row, mask=row < rows, other=0)
    first = tl.min(tl.where(queries > most_queries, start, tl.max(start)))
    tl.store(starts_ptr + row, tl.maximum(start, first), mask=row <= rows)
    tl.store(lengths_ptr + row, tl.where(queries > most_queries, length, queries), mask=row < rows)


class PrefillRows:
    """Two stand-ins for the batch's tensors, of which a prefill kernel takes one."""

    def __init__(self, most_rows: int, most_queries: int, device: torch.device) -> None:
        # The decode rows before the first prefill are empty, as padding is. vLLM puts none later,
        # and both kernels would run one that came later.
        self.query_start_loc = torch.empty(most_rows + 1, dtype=torch.int32, device=device)
        # For a kernel that needs a row for every token: decode rows have no context.
        self.seq_lens = torch.empty(most_rows, dtype=torch.int32, device=device)
        self._most_queries = most_queries

    def refresh(self, query_start_loc: torch.Tensor, seq_lens: torch.Tensor) -> None:
        _prefill_rows_kernel[(1,)](
            query_start_loc, seq_lens, self.query_start_loc, self.seq_lens, len(seq_lens),
            self._most_queries, BLOCK=triton.next_power_of_2(len(self.query_start_loc)),
        )  # fmt: skip
