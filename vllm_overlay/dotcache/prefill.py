"""Prefill: FlashAttention on the new tokens as they are, and then their cached context.

A turn attends to it on the codes. For a wider row it is widened, a window at a time. A graph has
one window, and reads the rest on the codes.
"""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Self

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

from vllm_overlay.dotcache import flash
from vllm_overlay.dotcache.ops.basis import Basis
from vllm_overlay.dotcache.ops.format import PageFormat
from vllm_overlay.dotcache.ops.turn_plan import TurnPlan
from vllm_overlay.dotcache.ops.turns import Scratch, add_context
from vllm_overlay.dotcache.ops.widen import cut_into_windows, widen, widen_ends

# Tokens of context that are dense at one time.
WINDOW_TOKENS = 8192
GRAPH_WINDOW_TOKENS = 16384
# With more new tokens than these, FlashAttention's speed pays for widening and its launches.
WIDEST_TURN = 512


@dataclass(frozen=True)
class Span:
    """Consecutive rows of the batch, and their query tokens."""

    tokens: slice
    offsets: torch.Tensor  # [rows + 1], from 0
    longest: int

    @classmethod
    def of(cls, offsets: list[int], device: torch.device) -> Self:
        lengths = [end - start for start, end in pairwise(offsets)]
        return cls(
            slice(offsets[0], offsets[-1]), _on(device, [0, *accumulate(lengths)]), max(lengths)
        )


@dataclass(frozen=True)
class ContextPass:
    queries: Span  # Its tokens count from the first of the prefill.
    keys: Span  # Places in the buffer.
    block_table: torch.Tensor
    starts: torch.Tensor


@dataclass(frozen=True)
class Turns:
    tokens: slice  # From the first of the prefill.
    plan: TurnPlan
    block_table: torch.Tensor

    @classmethod
    def of(
        cls, batch: CommonAttentionMetadata, offsets: torch.Tensor, tokens: int, widest: int,
        plan: TurnPlan,
    ) -> Self:  # fmt: skip
        table = batch.block_table_tensor
        plan.refresh(offsets, batch.seq_lens[: batch.num_reqs], table, tokens, widest)
        return cls(slice(0, tokens), plan, table)


@dataclass(frozen=True)
class Ends:
    """A graph's window: the wide rows' latest context, each in front of the row's new tokens.

    Without any context it is still needed, to keep a graph's padding away from FlashAttention.
    """

    keys: Span  # Places in the buffer.
    seq_lens: torch.Tensor
    block_table: torch.Tensor


@dataclass(frozen=True)
class Prefill:
    """From the first wide row to the last. A decode row between them is computed again later."""

    queries: Span
    passes: list[ContextPass]
    # Images whose tokens see each other both ways: those tokens, and the row's up to their last.
    images: list[tuple[Span, Span]] = field(default_factory=list)
    turns: Turns | None = None
    ends: Ends | None = None

    @classmethod
    def of_any(cls, batch: CommonAttentionMetadata, decode_width: int, plan: TurnPlan) -> Self:
        """For a graph, which replays any batch of these sizes."""
        offsets, tokens = batch.query_start_loc[: batch.num_reqs + 1], batch.num_actual_tokens
        first = offsets[:-1].where(offsets.diff() > decode_width, offsets[-1]).amin()
        offsets = offsets.maximum(first)
        rows, lengths = Span(slice(0, tokens), offsets, tokens), batch.seq_lens[: batch.num_reqs]
        keys = rows
        if tokens > WIDEST_TURN:
            widths = offsets.diff()
            contexts = (lengths - widths).clamp_min(0) * (widths > WIDEST_TURN)
            taken = contexts.cumsum(0, dtype=torch.int32).clamp_max(GRAPH_WINDOW_TOKENS)
            taken, room = torch.nn.functional.pad(taken, (1, 0)), tokens + GRAPH_WINDOW_TOKENS
            keys = Span(slice(0, room), offsets + taken, room)
            batch = batch.replace(seq_lens=lengths - taken.diff())
        turns = Turns.of(batch, offsets, tokens, tokens, plan)
        return cls(rows, [], turns=turns, ends=Ends(keys, lengths, batch.block_table_tensor))

    @classmethod
    def of(
        cls, batch: CommonAttentionMetadata, decode_width: int, plan: TurnPlan | None = None
    ) -> Self:
        """Without a plan for turns, all context is widened."""
        offsets, device = batch.query_start_loc_cpu.tolist(), batch.seq_lens.device
        widths = [offsets[row + 1] - offsets[row] for row in range(batch.num_reqs)]
        wide = [row for row, width in enumerate(widths) if width > decode_width]
        # The bound is exact for prefills.
        lengths = batch.seq_lens_cpu_upper_bound
        lengths = (batch.seq_lens if lengths is None else lengths).tolist()
        contexts = [(n - w) * (w > decode_width) for n, w in zip(lengths, widths, strict=False)]
        turns, widest = None, 0 if plan is None else WIDEST_TURN
        short = [row for row in wide if contexts[row] and widths[row] <= widest]
        if plan is not None and short:
            low, high = offsets[wide[0]], offsets[short[-1] + 1]
            starts = [min(max(offset, low), high) - low for offset in offsets[: len(widths) + 1]]
            turns = Turns.of(batch, _on(device, starts), high - low, widest, plan)
        passes, widened = [], [n * (w > widest) for n, w in zip(contexts, widths, strict=True)]
        for window in cut_into_windows(widened, WINDOW_TOKENS):
            first, last = window.first_row, window.first_row + len(window.starts)
            queries = [offset - offsets[wide[0]] for offset in offsets[first : last + 1]]
            keys = Span.of([0, *accumulate(window.lengths)], device)
            table, pieces = batch.block_table_tensor[first:last], _on(device, window.starts)
            passes.append(ContextPass(Span.of(queries, device), keys, table, pieces))
        images = []
        for row in wide if batch.mm_req_doc_ranges else ():
            first = offsets[row] - offsets[wide[0]]
            for low, high in batch.mm_req_doc_ranges.get(row, ()):  # Positions, both included.
                start = first + max(low - contexts[row], 0)
                end = first + min(high + 1 - contexts[row], widths[row])
                if end - start > 1:
                    images.append((Span.of([start, end], device), Span.of([first, end], device)))
        return cls(Span.of(offsets[wide[0] : wide[-1] + 2], device), passes, images, turns)

    def attend(
        self,
        qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        cache: torch.Tensor,
        basis: Basis,
        form: PageFormat,
        out: torch.Tensor,
        *,
        sinks: torch.Tensor | None = None,
        **flash_options: float | None,
    ) -> None:
        query, key, value, out = (tensor[self.queries.tokens] for tensor in (*qkv, out))
        keys = self.queries
        if ends := self.ends:
            keys, buffer = ends.keys, key.new_empty(2, ends.keys.longest, *key.shape[1:])
            widen_ends(
                cache, ends.block_table, ends.seq_lens, self.queries.offsets, keys.offsets,
                (key, value), basis, form, buffer,
            )  # fmt: skip
            key, value = buffer
        log_sums = _flash(query, key, value, out, self.queries, keys, causal=True, **flash_options)
        for image, seen in self.images:
            own, earlier = image.tokens, seen.tokens
            log_sums[:, own] = _flash(
                query[own],
                key[earlier],
                value[earlier],
                out[own],
                image,
                seen,
                causal=False,
                **flash_options,
            )
        if self.passes:
            self._add_context(query, key, cache, basis, form, out, log_sums, flash_options)
        if turns := self.turns:
            own, scale = turns.tokens, flash_options.get("softmax_scale") or form.head_size**-0.5
            add_context(
                query[own], cache, turns.block_table, turns.plan, basis, form, scale, out[own],
                log_sums[:, own], soft_cap=flash_options.get("softcap") or 0.0,
            )  # fmt: skip
        if sinks is not None:  # Last, since a sink counts once for all passes.
            out *= (log_sums - sinks[:, None]).sigmoid_().T[:, :, None]

    def _add_context(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        cache: torch.Tensor,
        basis: Basis,
        form: PageFormat,
        out: torch.Tensor,
        log_sums: torch.Tensor,
        flash_options: dict[str, float | None],
    ) -> None:
        buffer, spare = allocate_buffers(key, out)
        for part in self.passes:
            widen(
                cache,
                part.block_table,
                part.starts,
                part.keys.offsets,
                part.keys.longest,
                basis,
                form,
                buffer,
            )
            tokens, (keys, values) = part.queries.tokens, buffer[:, part.keys.tokens]
            context_sums = _flash(
                query[tokens],
                keys,
                values,
                spare[tokens],
                part.queries,
                part.keys,
                causal=False,
                **flash_options,
            )
            so_far, merged = log_sums[:, tokens].contiguous(), torch.empty_like(context_sums)
            merge_attn_states(out[tokens], spare[tokens], context_sums, out[tokens], so_far, merged)
            log_sums[:, tokens] = merged


def allocate_buffers(key: torch.Tensor, out: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Their size does not depend on the context's. The profiling run makes them too."""
    return key.new_empty(2, WINDOW_TOKENS, *key.shape[1:]), torch.empty_like(out)


def allocate_at_most(key: torch.Tensor, out: torch.Tensor) -> None:
    """For the profiling run: what a prefill of this many tokens may hold at one time."""
    allocate_buffers(key, out)
    Scratch.allocate(out)


def compile_widening(
    key: torch.Tensor, cache: torch.Tensor, table: torch.Tensor, basis: Basis, form: PageFormat
) -> None:
    """vLLM's warm-up has no prefill over cached context. With no tokens, nothing runs."""
    offsets, buffer = table.new_zeros(2), key.new_empty(2, 1, *key.shape[1:])
    widen(cache, table, offsets[:1], offsets, 0, basis, form, buffer)


def compile_turns(
    query: torch.Tensor, cache: torch.Tensor, table: torch.Tensor, plan: TurnPlan, basis: Basis,
    form: PageFormat, soft_cap: float,
) -> None:  # fmt: skip
    """Likewise."""
    log_sums = query.new_empty(query.shape[1], 1, dtype=torch.float32)
    out = query.new_empty(1, *query.shape[1:])
    add_context(query[:0], cache, table, plan, basis, form, 1.0, out, log_sums, soft_cap=soft_cap)


def _on(device: torch.device, numbers: list[int]) -> torch.Tensor:
    return async_tensor_h2d(numbers, device, torch.int32)


def _flash(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    queries: Span,
    keys: Span,
    **options: float | None,
) -> torch.Tensor:
    longest = queries.longest, keys.longest
    return flash.attend(q, k, v, out, (queries.offsets, keys.offsets), longest, **options)
