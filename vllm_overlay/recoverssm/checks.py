"""Trials of the kernels on one cache group, for `vllm-graft verify` and the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from vllm_overlay.common.trials.timing import copies_for_cold_cache, time_us
from vllm_overlay.common.trials.trial import Check, Gap, Trial
from vllm_overlay.recoverssm.gdn.ops import reference
from vllm_overlay.recoverssm.gdn.ops.prefill import gdn_prefill
from vllm_overlay.recoverssm.gdn.ops.tensors import GatedNorm, Gates, Tokens
from vllm_overlay.recoverssm.gdn.ops.verify import gdn_verify
from vllm_overlay.recoverssm.mamba2.ops import reference as mamba2_reference
from vllm_overlay.recoverssm.mamba2.ops import tensors as mamba2
from vllm_overlay.recoverssm.mamba2.ops.prefill import mamba2_prefill
from vllm_overlay.recoverssm.mamba2.ops.verify import mamba2_verify
from vllm_overlay.recoverssm.ops import commit, layout
from vllm_overlay.recoverssm.ops.conv import conv_prefill, conv_verify
from vllm_overlay.recoverssm.ops.layout import BatchLayout, RecordPool
from vllm_overlay.recoverssm.ops.moves import Progress, Samples, find_moves
from vllm_overlay.recoverssm.ops.reference import short_conv
from vllm_overlay.recoverssm.ops.rings import FOLD_INTERVAL
from vllm_overlay.recoverssm.ops.stack import Stack
from vllm_overlay.recoverssm.ops.tensors import RecordSpec, ShortConv, VerifyRows

_STATE_LEN = 3  # Columns of the conv state.
_UPSTREAMS_RING = 16  # The default of --replayssm-buffer-len.
_noise = partial(torch.randn, dtype=torch.bfloat16)


@dataclass(frozen=True)
class Sizes:
    """A trial's batch and layer sizes, by default Qwen's."""

    batch: int
    drafts: int
    key_heads: int = 16
    value_heads: int = 32
    head_size: int = 128
    group: int = 8  # The layers that one launch commits.
    accepted: float | None = None  # Mean tokens a step, in the timed one. By default, all.
    state_size: int | None = None  # Mamba2's. GDN's is the head size.

    @property
    def spec(self) -> RecordSpec:
        shape = (self.value_heads, self.head_size, self.state_size or self.head_size)
        return RecordSpec(self.key_heads, torch.bfloat16, shape, torch.float32)

    @property
    def pool(self) -> RecordPool:
        return RecordPool(self.batch, rings=self.batch, max_query_len=self.drafts + 1)


class _Batch:
    """One cache group's layout, without prefix caching. Request i is in row i."""

    def __init__(self, pool: RecordPool, offsets: torch.Tensor, table: torch.Tensor) -> None:
        self._offsets, self._table, device = offsets, table, offsets.device
        self.requests = pad(torch.tensor(pool.table(), device=device), (0, 1))
        self.layout = BatchLayout.allocate(pool.requests, int(offsets[-1]), device)
        self._stack = Stack([layout.group_tensors(self.layout, table)])
        self._indices, self._spare = self.requests[:, layout.INDEX].clone(), offsets.clone()

    def fill(self, seq_lens: torch.Tensor, folded: torch.Tensor) -> None:
        layout.fill_layouts(
            self.requests, self._offsets, seq_lens, self.layout, self._table, self._stack, None,
            folded,
        )  # fmt: skip

    def find_moves(self, sampled: torch.Tensor, folded: torch.Tensor) -> None:
        samples, progress = Samples(self._indices, sampled), Progress(folded, self._spare)
        find_moves(self.layout, self._stack, samples, progress, None)


class _States:
    """One layer's cache, records and output."""

    def __init__(self, sizes: Sizes, channels: int, blocks: int) -> None:
        shape, query_len = sizes.spec.state_shape, sizes.drafts + 1
        blocks = blocks or 1 + sizes.batch
        self.states = torch.randn(blocks, *shape)
        self.conv_state = _noise(blocks, _STATE_LEN + sizes.drafts, channels).mT
        self.records = sizes.spec.allocate(sizes.pool.records, query_len, self.states.device)
        for record in (self.records.updates, self.records.keys, self.records.decays):
            record.uniform_(0.5, 1)
        self.out = torch.full((sizes.batch * query_len, *shape[:2]), torch.nan).bfloat16()


class _Layer(_States):
    """One GDN layer's inputs."""

    def __init__(self, sizes: Sizes, blocks: int = 0) -> None:
        heads, size, query_len = sizes.value_heads, sizes.head_size, sizes.drafts + 1
        channels, tokens = (2 * sizes.key_heads + heads) * size, sizes.batch * query_len
        super().__init__(sizes, channels, blocks)
        packed = _noise(tokens, channels + heads * size)
        self.tokens = Tokens(packed[:, :channels], *_noise(tokens, 2 * heads).chunk(2, 1))
        gate = packed[:, channels:].unflatten(1, (heads, size))
        self.norm = GatedNorm(gate, _noise(size), 1e-6, False)
        self.gates = Gates(torch.randn(heads) - 2, _noise(heads))

    def verify(self, rows: VerifyRows) -> None:
        gdn_verify(self.tokens, self.gates, self.states, rows, self.records, self.out, self.norm)

    def decode(self, state: torch.Tensor, part: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """The reference's outputs for these tokens, and the state after each."""
        plain, states = reference.decode(state, self.tokens[part], self.gates)
        return reference.gated_norm(plain, replace(self.norm, gate=self.norm.gate[part])), states


class _Mamba2Layer(_States):
    def __init__(self, sizes: Sizes, blocks: int = 0) -> None:
        (heads, size, state_size), tokens = sizes.spec.state_shape, sizes.batch * (sizes.drafts + 1)
        channels = heads * size + 2 * sizes.key_heads * state_size
        super().__init__(sizes, channels, blocks)
        self.tokens = mamba2.Tokens(_noise(tokens, channels), _noise(tokens, heads))
        self.weights = mamba2.Weights(-(torch.randn(heads) - 2).exp(), _noise(heads), _noise(heads))

    def verify(self, rows: VerifyRows) -> None:
        mamba2_verify(self.tokens, self.weights, self.states, rows, self.records, self.out)

    def decode(self, state: torch.Tensor, part: slice) -> tuple[torch.Tensor, torch.Tensor]:
        return mamba2_reference.decode(state, self.tokens[part], self.weights)


class Speculation(Trial):
    """Verify and commit. The timed step's rings are at all stages, so its folds are the mean."""

    kind: Any = _Layer

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.sizes = sizes
        self.batch, self.query_len, group = sizes.batch, sizes.drafts + 1, sizes.group
        copies = copies_for_cold_cache(sizes.batch * sizes.spec.state_bytes, device)
        with device:
            self.layers = [self.kind(sizes) for _ in range(-(-copies // group) * group)]
            self.slots = (torch.randperm(self.batch) + 1).int()[:, None]
            self.offsets = torch.arange(self.batch + 1).int() * self.query_len
            row = torch.arange(self.batch).int()
            # Each 16 rows accept alike, so that the share of them that folds is exact.
            steps = row // FOLD_INTERVAL + torch.arange(2)[:, None]
            sums = (sizes.accepted or self.query_len) * steps
            self.accepted = sums.round().diff(dim=0)[0].int()
            self.stages, self.folded = row % FOLD_INTERVAL, torch.zeros_like(row)
        self._batch = _Batch(sizes.pool, self.offsets, self.slots)
        self._batch.requests[:, layout.HAS_PENDING] = 1
        self.rows, moves = self._batch.layout.first_rows(self.batch), self._batch.layout.moves
        self._timed = (self.stages + self.query_len, torch.zeros_like(row))
        self._batch.fill(*self._timed)
        self.groups = []
        for layers in (self.layers[i : i + group] for i in range(0, len(self.layers), group)):
            conv = [commit.conv_tensors(each.conv_state, None, moves) for each in layers]
            ssm = [commit.ssm_tensors(each.states, each.records, moves) for each in layers]
            self.groups.append((layers[0], Stack(conv), Stack(ssm)))

    def _upstreams_trackers(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return where each block's ring starts, and how many records wait in it."""
        accepted = self.sizes.accepted or self.query_len
        steps = int((_UPSTREAMS_RING - self.query_len) / accepted) + 1  # From one fold to the next.
        blocks = torch.arange(1 + self.batch, device=self.slots.device)
        return torch.zeros_like(blocks).int(), (accepted * (1 + blocks % steps)).int()

    def _upstreams_ring(self) -> Callable[[], None]:
        """Return upstream's verify, which also folds, and norm. Its rings are at all stages."""
        from vllm.model_executor.layers.mamba.ops.gdn_replayssm import gdn_replayssm_verify
        from vllm.third_party.flash_linear_attention.ops.layernorm_guard import layer_norm_fwd

        sizes, blocks = self.sizes, 1 + self.batch
        heads, size, rows = sizes.value_heads, sizes.head_size, _UPSTREAMS_RING + 1 + self.query_len
        with self.slots.device:
            shapes = (heads, rows, size), (sizes.key_heads, rows, size), (heads, rows)
            records = [[-torch.rand(blocks, *s) / size for s in shapes] for _ in self.layers]
        starts, pending = self._upstreams_trackers()

        def run() -> None:
            for layer, ring in zip(self.layers, records, strict=True):
                gdn_replayssm_verify(
                    layer.tokens.qkv, layer.tokens.a, layer.tokens.b, layer.gates.a_log,
                    layer.gates.dt_bias, layer.states, *ring, starts, pending, self.slots[:, 0],
                    self.offsets, layer.out, max_query_len=self.query_len,
                    logical_window=_UPSTREAMS_RING, scale=size**-0.5,
                )  # fmt: skip
                out, norm = layer.out.flatten(1), layer.norm
                layer_norm_fwd(
                    out, norm.weight.expand(heads, size), None, 1e-6, z=norm.gate.flatten(1),
                    out=out, group_size=size, is_rms_norm=True,
                )  # fmt: skip

        return run

    def verify(self) -> None:
        for layer in self.layers:
            layer.verify(self.rows)

    def commit(self, accepted: torch.Tensor | None = None) -> None:
        sampled = self.accepted if accepted is None else accepted
        moves = self._batch.layout.moves
        for first, conv, ssm in self.groups[:: 1 if accepted is None else len(self.groups)]:
            self._batch.find_moves(sampled, self.folded)
            commit.commit_conv_states(first.conv_state, _STATE_LEN, None, moves, conv)
            commit.commit_ssm_states(first.states, first.records, moves, ssm)
            self._batch.fill(*self._timed)  # The engine fills the layouts at each step.

    def compare(self) -> list[Gap]:
        """Run two steps of the first layer. The second has pending records, and some folds."""
        layer, blocks, query_len = self.layers[0], self.rows.blocks.long(), self.query_len
        counts = [query_len - row % query_len for row in range(self.batch)]
        history = [[state] for state in layer.states[blocks].double()]
        starts, sampled = FOLD_INTERVAL - 1 - self.stages, self.accepted.new_tensor(counts)
        for step in range(2):
            conv_state = layer.conv_state[blocks]
            self._batch.requests[:, layout.HAS_PENDING] = step
            self._batch.fill(starts + step * sampled + query_len, self.folded)
            self.verify()
            self.commit(sampled)

            outputs, kept = [], []
            for row, count in enumerate(counts):
                part = slice(row * query_len, (row + 1) * query_len)
                output, after = layer.decode(history[row][-1], part)
                outputs.append(output)
                kept.append(conv_state[row, :, count - 1 : count - 1 + _STATE_LEN])
                history[row] += after[:count]
        due = (starts + 2 * sampled) // FOLD_INTERVAL * FOLD_INTERVAL - starts
        states = torch.stack([history[row][n] for row, n in enumerate(due.clamp(0).tolist())])
        moved = layer.conv_state[blocks][..., :_STATE_LEN]
        return [
            Gap.between("outputs", layer.out, torch.cat(outputs), 2e-2),
            Gap.between("SSM states", layer.states[blocks].flatten(2), states.flatten(2), 5e-5),
            Gap.between("conv states", moved.mT, torch.stack(kept).mT, 1e-9),
        ]

    def us_a_layer(self, *parts: Callable[[], object]) -> float:
        return round(time_us(parts) * len(parts) / len(self.layers), 2)

    def ours_us(self) -> float:
        return self.us_a_layer(self.verify, self.commit)

    def stock_us(self) -> float | None:
        # Without drafts upstream has another kernel.
        return self.us_a_layer(self._upstreams_ring()) if self.sizes.drafts else None


class Mamba2Speculation(Speculation):
    kind = _Mamba2Layer

    def _upstreams_ring(self) -> Callable[[], None]:
        """Return upstream's verify, which also folds. Neither side includes the norm."""
        from vllm.model_executor.layers.mamba.ops.selective_state_update_replayssm_spec import (
            selective_state_update_replayssm_spec,
        )

        heads, size, state_size = shape = self.sizes.spec.state_shape
        blocks, groups = 1 + self.batch, self.sizes.key_heads
        rows = _UPSTREAMS_RING + self.query_len
        trackers, calls = self._upstreams_trackers(), []
        for layer in self.layers:
            with self.slots.device:
                ring = _noise(blocks, heads, rows, size), _noise(blocks, groups, rows, state_size)
                steps = torch.rand(blocks, heads, rows)
            xbc, weights = layer.tokens.xbc, layer.weights
            x = xbc[:, : heads * size].unflatten(1, (heads, size))
            B, C = xbc[:, heads * size :].unflatten(1, (2, groups, state_size)).unbind(1)
            calls.append(partial(
                selective_state_update_replayssm_spec, layer.states, *ring, steps, *trackers, x,
                layer.tokens.dt[:, :, None].expand_as(x), weights.A[:, None, None].expand(shape),
                B, C, layer.out, self.offsets, self.query_len, self.slots[:, 0],
                weights.D[:, None].expand(heads, size),
                weights.dt_bias[:, None].expand(heads, size), dt_softplus=True,
            ))  # fmt: skip

        def run() -> None:
            for call in calls:
                call()

        return run


class Mamba2Prefill(Trial):
    """A prompt's second part through the conv and the scan, with a checkpoint inside a chunk."""

    def __init__(self, length: int, sizes: Sizes, device: torch.device) -> None:
        self.checkpoint = length // 2 | 1
        with device:
            self.layer = layer = _Mamba2Layer(replace(sizes, batch=length, drafts=0), blocks=3)
            channels = layer.conv_state.shape[1]
            weight, bias = _noise(channels, _STATE_LEN + 1), _noise(channels)
            offsets, table = torch.tensor([0, length]).int(), torch.tensor([[1]]).int()
        self.conv = ShortConv(weight, layer.conv_state, bias=bias)
        self.tokens = replace(layer.tokens, xbc=torch.empty_like(layer.tokens.xbc))
        batch = _Batch(RecordPool(1, 0, 1), offsets, table)
        batch.requests[0, layout.VERIFIES], batch.requests[0, -1] = 0, 2
        batch.requests[0, layout.CHECKPOINT], self.layout = self.checkpoint, batch.layout
        batch.fill(offsets[1:] + 99, offsets)

    def run(self) -> None:
        layer, prefills = self.layer, self.layout.prefills
        conv_prefill(layer.tokens.xbc, self.conv, prefills, self.tokens.xbc)
        mamba2_prefill(self.tokens, layer.weights, layer.states, prefills, layer.out)

    def compare(self) -> list[Gap]:
        layer = self.layer
        inputs = torch.cat([layer.conv_state[1].T, layer.tokens.xbc]).double()
        tokens = replace(layer.tokens, xbc=short_conv(inputs, self.conv))
        outputs, states = mamba2_reference.decode(layer.states[1].double(), tokens, layer.weights)
        kept = states[[-1, self.checkpoint - 1]]
        self.run()
        return [
            Gap.between("conv outputs", self.tokens.xbc, tokens.xbc, 4e-3),
            Gap.between("prefill outputs", layer.out.flatten(1), outputs.flatten(1), 2e-2),
            Gap.between("prefill states", layer.states[1:].flatten(2), kept.flatten(2), 2e-2),
        ]

    def ours_us(self) -> float:
        return round(time_us([self.run] * 4), 2)


class MixedStep(Trial):
    """A layer's convs and its chunked prefill: a verifying row, and then a prompt's second part."""

    def __init__(self, length: int, sizes: Sizes, device: torch.device) -> None:
        self.sizes, self.query_len = sizes, sizes.drafts + 1
        with device:
            self.layer = _Layer(replace(sizes, batch=1 + -(-length // self.query_len)), blocks=3)
            weight = torch.randn(self.layer.conv_state.shape[1], _STATE_LEN + 1).bfloat16()
            offsets = torch.tensor([0, self.query_len, self.query_len + length]).int()
            table = torch.tensor([[1], [2]]).int()
        self.conv, self.end = ShortConv(weight, self.layer.conv_state), self.query_len + length
        self.tokens = replace(self.layer.tokens, qkv=self.layer.tokens.qkv.contiguous())
        batch = _Batch(RecordPool(2, 0, self.query_len), offsets, table)
        batch.requests[1, layout.VERIFIES], self.layout = 0, batch.layout
        batch.fill(offsets[1:] + 99, offsets)

    def run(self) -> None:
        layer, prefills = self.layer, self.layout.prefills
        conv_verify(layer.tokens.qkv, self.conv, self.layout.first_rows(2), self.tokens.qkv)
        conv_prefill(
            layer.tokens.qkv, self.conv, prefills, self.tokens.qkv,
            l2norm_heads=2 * self.sizes.key_heads, head_size=self.sizes.head_size,
        )  # fmt: skip
        gdn_prefill(self.tokens, layer.gates, layer.states, prefills, layer.out, layer.norm)

    def compare(self) -> list[Gap]:
        layer, part = self.layer, slice(self.query_len, self.end)
        verified, prompt = (
            short_conv(torch.cat([state[:, :_STATE_LEN].T, inputs]).double(), self.conv)
            for state, inputs in (
                (layer.conv_state[1], layer.tokens.qkv[: self.query_len]),
                (layer.conv_state[2], layer.tokens.qkv[part]),
            )
        )
        tokens = Tokens(prompt, layer.tokens.a[part], layer.tokens.b[part])
        plain, states = reference.decode(layer.states[2].double(), tokens, layer.gates)
        outputs = reference.gated_norm(plain, replace(layer.norm, gate=layer.norm.gate[part]))
        self.run()
        return [
            Gap.between("conv outputs", self.tokens.qkv[: self.query_len], verified, 4e-3),
            Gap.between("prefill outputs", layer.out[part].flatten(1), outputs.flatten(1), 2e-2),
            Gap.between("prefill states", layer.states[2].flatten(1), states[-1].flatten(1), 2e-2),
        ]

    def ours_us(self) -> float:
        return round(time_us([self.run] * 4), 2)


_NEMOTRON = Sizes(32, 3, key_heads=8, value_heads=96, head_size=80, accepted=3, state_size=128)
CHECKS = [
    *(
        Check(f"batch {sizes.batch}, {sizes.drafts} drafts", partial(Speculation, sizes))
        for sizes in (Sizes(32, 3, accepted=3), Sizes(16, 7, accepted=4), Sizes(32, 0))
    ),
    Check("prefill of 150 tokens", partial(MixedStep, 150, Sizes(1, 3))),
    Check("Mamba2, batch 32, 3 drafts", partial(Mamba2Speculation, _NEMOTRON)),
    Check(
        "Mamba2, batch 32, no drafts",
        partial(Mamba2Speculation, replace(_NEMOTRON, drafts=0, accepted=None)),
    ),
    Check("Mamba2, prefill of 150 tokens", partial(Mamba2Prefill, 150, _NEMOTRON)),
]
