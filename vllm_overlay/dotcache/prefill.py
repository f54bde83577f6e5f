"""Prefill: FlashAttention on the new tokens as they are, and then their cached context.

Short prefills, called extends, read the quantized context directly. Long ones dequantize it in
chunks for FlashAttention. A graph dequantizes one chunk, and reads the rest as extends do. So does
a layer with a sliding window, since there a chunk must lie right in front of the new tokens.
"""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Self

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

from vllm_overlay.common.attention.ops.prefill_view import PrefillView
from vllm_overlay.common.attention.ops.stream_k import StreamKSchedule
from vllm_overlay.dotcache import flash
from vllm_overlay.dotcache.flash import Varlen
from vllm_overlay.dotcache.ops.coded_cache import CodedCache
from vllm_overlay.dotcache.ops.dequantize import cut_into_chunks, dequantize, dequantize_ends
from vllm_overlay.dotcache.ops.extend import ExtendScratch, add_context

# Tokens of context that are dense at one time.
DEQUANT_CHUNK_TOKENS = 8192
GRAPH_DEQUANT_TOKENS = 16384
# With more new tokens than these, FlashAttention's speed pays for dequantizing and its launches.
MAX_EXTEND_LEN = 512


@dataclass(frozen=True)
class ContextPass:
    queries: Varlen  # Its tokens count from the first of the prefill.
    keys: Varlen  # In the buffer.
    block_table: torch.Tensor
    starts: torch.Tensor


@dataclass(frozen=True)
class Extends:
    tokens: slice  # From the first of the prefill.
    schedule: StreamKSchedule


@dataclass(frozen=True)
class Ends:
    """The long prefills' latest context, each in front of its new tokens.

    A graph needs it even without context, to keep its padding away from FlashAttention.
    """

    keys: Varlen  # In the buffer.
    seq_lens: torch.Tensor
    block_table: torch.Tensor


@dataclass(frozen=True)
class Prefill:
    """The requests from the first prefill to the last. A decode between them is computed again."""

    queries: Varlen
    block_table: torch.Tensor
    extends: Extends | None
    passes: list[ContextPass] = field(default_factory=list)
    # Images whose tokens see each other both ways: those tokens, and all up to their last.
    images: list[tuple[Varlen, Varlen]] = field(default_factory=list)
    ends: Ends | None = None

    @classmethod
    def for_graph(
        cls, batch: CommonAttentionMetadata, view: PrefillView, schedule: StreamKSchedule
    ) -> Self:
        """Plan on the device, for a graph that replays any batch of these sizes."""
        tokens, table = batch.num_actual_tokens, batch.block_table_tensor
        seq_lens = left = batch.seq_lens[: batch.num_reqs]
        view.refresh(batch.query_start_loc, seq_lens)
        offsets = view.query_start_loc[: batch.num_reqs + 1]
        queries = keys = Varlen(slice(0, tokens), offsets, tokens)
        if tokens > MAX_EXTEND_LEN:
            query_lens = offsets.diff()
            contexts = (seq_lens - query_lens).clamp_min(0) * (query_lens > MAX_EXTEND_LEN)
            most = GRAPH_DEQUANT_TOKENS
            if schedule.window:
                contexts = contexts.clamp_max(schedule.window - 1)
                most = min(most, (schedule.window - 1) * (tokens // (MAX_EXTEND_LEN + 1)))
            taken = contexts.cumsum(0, dtype=torch.int32).clamp_max(most)
            taken, room = torch.nn.functional.pad(taken, (1, 0)), tokens + most
            keys, left = Varlen(slice(0, room), offsets + taken, room), seq_lens - taken.diff()
        schedule.refresh(offsets, left, table, tokens, tokens, seq_lens)
        ends = Ends(keys, seq_lens, table)
        return cls(queries, table, Extends(queries.tokens, schedule), ends=ends)

    @classmethod
    def of(
        cls, batch: CommonAttentionMetadata, max_decode_len: int, schedule: StreamKSchedule
    ) -> Self:
        """Plan from the host's lengths."""
        offsets, table = batch.query_start_loc_cpu.tolist(), batch.block_table_tensor
        query_lens = [offsets[req + 1] - offsets[req] for req in range(batch.num_reqs)]
        prefills = [req for req, count in enumerate(query_lens) if count > max_decode_len]
        first_token, device = offsets[prefills[0]], table.device
        bounds = batch.seq_lens_cpu_upper_bound  # They are exact for prefills.
        lengths = zip((batch.seq_lens if bounds is None else bounds).tolist(), query_lens)  # noqa: B905
        contexts = [(n - count) * (count > max_decode_len) for n, count in lengths]
        long = [n * (count > MAX_EXTEND_LEN) for n, count in zip(contexts, query_lens, strict=True)]
        seq_lens, own = batch.seq_lens[: batch.num_reqs], slice(prefills[0], prefills[-1] + 1)

        extends, passes, images, ends = None, [], [], None
        taken = [0] * (len(long) + 1)  # Tokens of context in `ends`, before each request's.
        if window := schedule.window:
            seen = accumulate((min(n, window - 1) for n in long), initial=0)
            taken = [min(total, DEQUANT_CHUNK_TOKENS) for total in seen]
            coded = [r for r in prefills if min(contexts[r], window - 1) > taken[r + 1] - taken[r]]
        else:
            coded = [req for req in prefills if contexts[req] and not long[req]]
            for chunk in cut_into_chunks(long, DEQUANT_CHUNK_TOKENS):
                first, last = chunk.first_req, chunk.first_req + len(chunk.starts)
                queries = _varlen([n - first_token for n in offsets[first : last + 1]], device)
                keys = _varlen([0, *accumulate(chunk.lengths)], device)
                starts = _on(device, chunk.starts)
                passes.append(ContextPass(queries, keys, table[first:last], starts))
        places = [n - first_token + before for n, before in zip(offsets, taken)]  # noqa: B905
        if taken[-1]:
            keys = _varlen(places[own.start : own.stop + 1], device)
            ends = Ends(keys, seq_lens[own], table[own])
        if coded:
            tokens = offsets[coded[-1] + 1] - first_token
            firsts = [min(max(n - first_token, 0), tokens) for n in offsets[: batch.num_reqs + 1]]
            left = seq_lens - _on(device, taken).diff() if ends else seq_lens
            widest = tokens if window else MAX_EXTEND_LEN
            schedule.refresh(_on(device, firsts), left, table, tokens, widest, seq_lens)
            extends = Extends(slice(0, tokens), schedule)
        for req in prefills if batch.mm_req_doc_ranges else ():
            first = offsets[req] - first_token
            for low, high in batch.mm_req_doc_ranges.get(req, ()):  # Positions, both included.
                start = first + max(low - contexts[req], 0)
                end = first + min(high + 1 - contexts[req], query_lens[req])
                if end - start > 1:
                    keys = _varlen([places[req], end + taken[req + 1]], device)
                    images.append((_varlen([start, end], device), keys))
        queries = _varlen(offsets[own.start : own.stop + 1], device)
        return cls(queries, table, extends, passes, images, ends)

    def attend(
        self, qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor], cache: CodedCache,
        out: torch.Tensor, options: flash.Options, sinks: torch.Tensor | None = None,
        positions: torch.Tensor | None = None,  # Of the batch's tokens, for a window.
    ) -> None:  # fmt: skip
        query, key, value, out = (tensor[self.queries.tokens] for tensor in (*qkv, out))
        keys = self.queries
        if ends := self.ends:
            keys, buffer = ends.keys, key.new_empty(2, ends.keys.tokens.stop, *key.shape[1:])
            dequantize_ends(
                cache, ends.block_table, ends.seq_lens, self.queries.offsets, keys.offsets,
                (key, value), buffer,
            )  # fmt: skip
            key, value = buffer
        lse = flash.attend(query, key, value, out, self.queries, keys, options, causal=True)
        for image, seen in self.images:
            tensors = query[image.tokens], key[seen.tokens], value[seen.tokens], out[image.tokens]
            lse[:, image.tokens] = flash.attend(*tensors, image, seen, options, causal=False)
        if self.passes:
            self._add_chunks(query, key, cache, out, lse, options)
        if extends := self.extends:
            own = extends.tokens
            add_context(
                query[own], cache, self.block_table, extends.schedule, options.scale, out[own],
                lse[:, own], soft_cap=options.soft_cap,
                positions=None if positions is None else positions[self.queries.tokens],
            )  # fmt: skip
        if sinks is not None:  # Last, since a sink counts once for all passes.
            out *= (lse - sinks[:, None]).sigmoid_().T[:, :, None]

    def _add_chunks(
        self, query: torch.Tensor, key: torch.Tensor, cache: CodedCache, out: torch.Tensor,
        lse: torch.Tensor, options: flash.Options,
    ) -> None:  # fmt: skip
        buffer, spare = _allocate_buffers(key, out)
        for each in self.passes:
            own, keys = each.queries.tokens, each.keys
            dequantize(cache, each.block_table, each.starts, keys.offsets, keys.max_len, buffer)
            (k, v), part = buffer[:, keys.tokens], spare[own]
            part_lse = flash.attend(query[own], k, v, part, each.queries, keys, options, False)
            so_far, merged = lse[:, own].contiguous(), torch.empty_like(part_lse)
            merge_attn_states(out[own], part, part_lse, out[own], so_far, merged)
            lse[:, own] = merged


def _allocate_buffers(key: torch.Tensor, out: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A chunk of dense keys and values, and an output. No size depends on the context's."""
    return key.new_empty(2, DEQUANT_CHUNK_TOKENS, *key.shape[1:]), torch.empty_like(out)


def allocate_at_most(key: torch.Tensor, out: torch.Tensor, window: int = 0) -> None:
    """Allocate, for the profiling run, what a prefill of this many tokens may hold at one time."""
    if window:
        _held = key.new_empty(2, len(key) + DEQUANT_CHUNK_TOKENS, *key.shape[1:])
    else:
        _allocate_buffers(key, out)
    ExtendScratch.allocate(out, window)


def compile_context_kernels(
    qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor], cache: CodedCache, table: torch.Tensor,
    schedule: StreamKSchedule, soft_cap: float,
) -> None:  # fmt: skip
    """Launch them with no tokens. vLLM's warm-up has no prefill over cached context."""
    query, key, value = qkv
    offsets, buffer = table.new_zeros(2), key.new_empty(2, 1, *key.shape[1:])
    if schedule.window:
        dequantize_ends(cache, table, offsets[:1], offsets, offsets, (key, value), buffer[:, :0])
    else:
        dequantize(cache, table, offsets[:1], offsets, 0, buffer)
    lse = query.new_empty(query.shape[1], 1, dtype=torch.float32)
    out = query.new_empty(1, *query.shape[1:])
    add_context(
        query[:0], cache, table, schedule, 1.0, out, lse, soft_cap=soft_cap, positions=offsets
    )


def _varlen(offsets: list[int], device: torch.device) -> Varlen:
    lengths = [end - start for start, end in pairwise(offsets)]
    tokens = slice(offsets[0], offsets[-1])
    return Varlen(tokens, _on(device, [0, *accumulate(lengths)]), max(lengths))


def _on(device: torch.device, numbers: list[int]) -> torch.Tensor:
    return async_tensor_h2d(numbers, device, torch.int32)
