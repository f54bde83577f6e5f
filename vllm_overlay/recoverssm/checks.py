"""For `vllm-graft verify` and the benchmark: GDN's kernels on one cache group's layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from vllm_overlay.common.trials.timing import copies_for_cold_cache, time_us
from vllm_overlay.common.trials.trial import Check, Gap, Trial
from vllm_overlay.recoverssm.ops import reference, rings
from vllm_overlay.recoverssm.ops.batch import WAITS, BatchPlan, plan_batch
from vllm_overlay.recoverssm.ops.commit import commit_states, commit_windows
from vllm_overlay.recoverssm.ops.conv import conv_prefills, conv_rows
from vllm_overlay.recoverssm.ops.plan import Plan
from vllm_overlay.recoverssm.ops.prefill import gdn_prefill
from vllm_overlay.recoverssm.ops.tensors import (
    GatedNorm,
    Gates,
    LayerStack,
    Records,
    ShortConv,
    Tokens,
)
from vllm_overlay.recoverssm.ops.verify import gdn_verify

_HISTORY = 3  # Columns of the conv window.
_UPSTREAMS_RING = 16  # The default of --replayssm-buffer-len.


@dataclass(frozen=True)
class Sizes:
    """By default Qwen's."""

    batch: int
    drafts: int
    key_heads: int = 16
    value_heads: int = 32
    head_size: int = 128
    group: int = 8  # The layers that one launch commits.
    accepted: float | None = None  # Mean tokens a step, in the timed one. By default, all.

    @property
    def state_bytes(self) -> int:
        return self.value_heads * self.head_size**2 * 4


class _Layer:
    """One GDN layer's inputs."""

    def __init__(self, sizes: Sizes, blocks: int = 0) -> None:
        heads, size, window = sizes.value_heads, sizes.head_size, sizes.drafts + 1
        channels, tokens = (2 * sizes.key_heads + heads) * size, sizes.batch * window
        noise = partial(torch.randn, dtype=torch.bfloat16)
        packed = noise(tokens, channels + heads * size)
        self.tokens = Tokens(packed[:, :channels], *noise(tokens, 2 * heads).chunk(2, 1))
        gate = packed[:, channels:].unflatten(1, (heads, size))
        self.norm = GatedNorm(gate, noise(size), 1e-6, False)
        self.gates = Gates(torch.randn(heads) - 2, noise(heads))
        self.states = torch.randn(blocks or 1 + sizes.batch, heads, size, size)
        self.windows = noise(blocks or 1 + sizes.batch, _HISTORY + sizes.drafts, channels).mT
        slots = -(-sizes.batch * (rings.INTERVAL - 1 + window) // window)
        self.records = Records.allocate(
            slots, window, sizes.key_heads, self.states.shape[1:], torch.bfloat16
        )
        for record in vars(self.records).values():
            record.uniform_(0.5, 1)
        self.out = torch.full(gate.shape, torch.nan, dtype=torch.bfloat16)


class Speculation(Trial):
    """In the timed step the rings are at all stages, so the folds are those of a mean step."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.sizes = sizes
        self.batch, self.window, group = sizes.batch, sizes.drafts + 1, sizes.group
        copies = copies_for_cold_cache(sizes.batch * sizes.state_bytes, device)
        with device:
            self.layers = [_Layer(sizes) for _ in range(-(-copies // group) * group)]
            self.slots = (torch.randperm(self.batch) + 1).int()[:, None]
            self.offsets = torch.arange(self.batch + 1).int() * self.window
            row, size = torch.arange(self.batch).int(), rings.INTERVAL - 1 + self.window
            # Each 16 rows accept alike, so that the share of them that folds is exact.
            sums = (sizes.accepted or self.window) * (
                row // rings.INTERVAL + torch.arange(2)[:, None]
            )
            self.accepted = sums.round().diff(dim=0)[0].int()
            self.requests = torch.tensor(
                [[i, i * size, size, rings.INTERVAL, 1, 0, 0] for i in range(self.batch)]
            ).int()
            self.stages, self.folded = row % rings.INTERVAL, torch.zeros_like(row)
        self.batch_plan = BatchPlan.allocate(self.batch, 0, device)
        self.rows = self.batch_plan.first_rows(self.batch)
        self._timed = (self.requests, self.stages + self.window, torch.zeros_like(row))
        self._plan_batch(*self._timed)
        self.plan = Plan.allocate(self.batch, device)
        self.groups = [
            (
                layers[0],
                LayerStack([(layer.states, *vars(layer.records).values()) for layer in layers]),
                LayerStack([(layer.windows,) for layer in layers]),
            )
            for layers in (self.layers[i : i + group] for i in range(0, len(self.layers), group))
        ]

    def _plan_batch(
        self, requests: torch.Tensor, seq_lens: torch.Tensor, folded: torch.Tensor
    ) -> None:
        plan_batch(requests, self.offsets, seq_lens, self.slots, None, folded, self.batch_plan)

    def _upstreams_ring(self) -> Callable[[], None]:
        """Its verify kernel, which also folds, and its norm. Its rings too are at all stages."""
        from vllm.model_executor.layers.mamba.ops.gdn_replayssm import gdn_replayssm_verify
        from vllm.third_party.flash_linear_attention.ops.layernorm_guard import layer_norm_fwd

        sizes, blocks = self.sizes, 1 + self.batch
        heads, size, rows = sizes.value_heads, sizes.head_size, _UPSTREAMS_RING + 1 + self.window
        accepted = sizes.accepted or self.window
        steps = int((_UPSTREAMS_RING - self.window) / accepted) + 1  # From one fold to the next.
        with self.slots.device:
            shapes = (heads, rows, size), (sizes.key_heads, rows, size), (heads, rows)
            records = [[-torch.rand(blocks, *s) / size for s in shapes] for _ in self.layers]
            waiting = (accepted * (1 + torch.arange(blocks) % steps)).int()
        starts = torch.zeros_like(waiting)

        def run() -> None:
            for layer, ring in zip(self.layers, records, strict=True):
                gdn_replayssm_verify(
                    *vars(layer.tokens).values(), layer.gates.a_log, layer.gates.dt_bias,
                    layer.states, *ring, starts, waiting, self.slots[:, 0], self.offsets, layer.out,
                    max_query_len=self.window, logical_window=_UPSTREAMS_RING, scale=size**-0.5,
                )  # fmt: skip
                out, norm = layer.out.flatten(1), layer.norm
                layer_norm_fwd(
                    out, norm.weight.expand(heads, size), None, 1e-6, z=norm.gate.flatten(1),
                    out=out, group_size=size, is_rms_norm=True,
                )  # fmt: skip

        return run

    def verify(self) -> None:
        for layer in self.layers:
            inputs = (layer.tokens, layer.gates, layer.states, self.rows, layer.records)
            gdn_verify(*inputs, layer.out, layer.norm)

    def commit(self, accepted: torch.Tensor | None = None) -> None:
        sampled = self.accepted if accepted is None else accepted
        for first, states, windows in self.groups[:: 1 if accepted is None else len(self.groups)]:
            commit_windows(first.windows, _HISTORY, windows, sampled, self.rows, None, self.plan)
            ring = (self.rows.rings, self.folded)
            commit_states(first.states, first.records, states, self.plan, self.batch, *ring)
            self._plan_batch(*self._timed)  # The engine plans each group at each step.

    def compare(self) -> list[Gap]:
        """Two steps of the first layer. The second meets waiting records, and some rows fold."""
        layer, blocks, window = self.layers[0], self.rows.blocks.long(), self.window
        counts = [window - row % window for row in range(self.batch)]
        history = [[state] for state in layer.states[blocks].double()]
        starts, sampled = rings.INTERVAL - 1 - self.stages, self.accepted.new_tensor(counts)
        for step in range(2):
            windows, requests = layer.windows[blocks], self.requests.clone()
            requests[:, WAITS] = step
            self._plan_batch(requests, starts + step * sampled + window, self.folded)
            self.verify()
            self.commit(sampled)

            outputs, kept = [], []
            for row, count in enumerate(counts):
                part = slice(row * window, (row + 1) * window)
                tokens = Tokens(*(tensor[part] for tensor in vars(layer.tokens).values()))
                plain, after = reference.decode(history[row][-1], tokens, layer.gates)
                norm = replace(layer.norm, gate=layer.norm.gate[part])
                outputs.append(reference.gated_norm(plain, norm))
                kept.append(windows[row, :, count - 1 : count - 1 + _HISTORY])
                history[row] += after[:count]
        due = (starts + 2 * sampled) // rings.INTERVAL * rings.INTERVAL - starts
        states = torch.stack([history[row][n] for row, n in enumerate(due.clamp(0).tolist())])
        moved = layer.windows[blocks][..., :_HISTORY]
        return [
            Gap.between("outputs", layer.out, torch.cat(outputs), 2e-2),
            Gap.between("states", layer.states[blocks].flatten(2), states.flatten(2), 5e-5),
            Gap.between("conv windows", moved.mT, torch.stack(kept).mT, 1e-9),
        ]

    def us_a_layer(self, *parts: Callable[[], object]) -> float:
        return round(time_us(parts) * len(parts) / len(self.layers), 2)

    def ours_us(self) -> float:
        return self.us_a_layer(self.verify, self.commit)

    def stock_us(self) -> float:
        return self.us_a_layer(self._upstreams_ring())


class Prefill(Trial):
    """A layer's convs and its chunked prefill: a verifying row, and then a prompt's second part."""

    def __init__(self, length: int, sizes: Sizes, device: torch.device) -> None:
        self.sizes, self.window = sizes, sizes.drafts + 1
        with device:
            self.layer = _Layer(replace(sizes, batch=1 + -(-length // self.window)), blocks=3)
            weight = torch.randn(self.layer.windows.shape[1], _HISTORY + 1).bfloat16()
            requests = torch.tensor([[0, 0, self.window, 1, 0, 0, 0], [-1, *[0] * 6]]).int()
            offsets = torch.tensor([0, self.window, self.window + length]).int()
            table = torch.tensor([[1], [2]]).int()
        self.conv, self.end = ShortConv(weight, self.layer.windows), self.window + length
        self.tokens = replace(self.layer.tokens, qkv=self.layer.tokens.qkv.contiguous())
        self.plan = BatchPlan.allocate(2, self.end, device)
        plan_batch(requests, offsets, offsets[1:] + 99, table, None, offsets, self.plan)

    def run(self) -> None:
        layer, prefills = self.layer, self.plan.prefills
        conv_rows(layer.tokens.qkv, self.conv, self.plan.first_rows(2), self.tokens.qkv)
        conv_prefills(
            layer.tokens.qkv, self.conv, prefills, self.tokens.qkv,
            unit_heads=2 * self.sizes.key_heads, head_size=self.sizes.head_size,
        )  # fmt: skip
        gdn_prefill(self.tokens, layer.gates, layer.states, prefills, layer.out, layer.norm)

    def compare(self) -> list[Gap]:
        layer, part = self.layer, slice(self.window, self.end)
        verified, prompt = (
            reference.short_conv(torch.cat([window[:, :_HISTORY].T, inputs]).double(), self.conv)
            for window, inputs in (
                (layer.windows[1], layer.tokens.qkv[: self.window]),
                (layer.windows[2], layer.tokens.qkv[part]),
            )
        )
        tokens = Tokens(prompt, layer.tokens.a[part], layer.tokens.b[part])
        plain, states = reference.decode(layer.states[2].double(), tokens, layer.gates)
        outputs = reference.gated_norm(plain, replace(layer.norm, gate=layer.norm.gate[part]))
        self.run()
        return [
            Gap.between("conv outputs", self.tokens.qkv[: self.window], verified, 4e-3),
            Gap.between("prefill outputs", layer.out[part].flatten(1), outputs.flatten(1), 2e-2),
            Gap.between("prefill states", layer.states[2].flatten(1), states[-1].flatten(1), 2e-2),
        ]

    def ours_us(self) -> float:
        return round(time_us([self.run] * 4), 2)


CHECKS = [
    *(
        Check(f"batch {sizes.batch}, {sizes.drafts} drafts", partial(Speculation, sizes))
        for sizes in (Sizes(32, 3, accepted=3), Sizes(16, 7, accepted=4))
    ),
    Check("prefill of 150 tokens", partial(Prefill, 150, Sizes(1, 3))),
]
