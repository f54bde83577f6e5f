"""For `vllm-graft verify` and the benchmark: verify and commit on one cache group's layers."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from vllm_overlay.common.trials.timing import copies_for_cold_cache, time_us
from vllm_overlay.common.trials.trial import Check, Gap, Trial
from vllm_overlay.recoverssm.ops import reference
from vllm_overlay.recoverssm.ops.commit import commit_states, commit_windows
from vllm_overlay.recoverssm.ops.plan import Plan
from vllm_overlay.recoverssm.ops.tensors import GatedNorm, Gates, LayerStack, Records, Rows, Tokens
from vllm_overlay.recoverssm.ops.verify import gdn_verify

_HISTORY = 3  # Columns of the conv window.


@dataclass(frozen=True)
class Sizes:
    """By default Qwen's."""

    batch: int
    drafts: int
    key_heads: int = 16
    value_heads: int = 32
    head_size: int = 128
    group: int = 8  # The layers that one launch commits.

    @property
    def state_bytes(self) -> int:
        return self.value_heads * self.head_size**2 * 4


class _Layer:
    """One GDN layer's inputs, with a state for every draft as stock needs."""

    def __init__(self, sizes: Sizes) -> None:
        heads, size, window = sizes.value_heads, sizes.head_size, sizes.drafts + 1
        channels, tokens = (2 * sizes.key_heads + heads) * size, sizes.batch * window
        noise = partial(torch.randn, dtype=torch.bfloat16)
        packed = noise(tokens, channels + heads * size)
        self.tokens = Tokens(packed[:, :channels], *noise(tokens, 2 * heads).chunk(2, 1))
        gate = packed[:, channels:].unflatten(1, (heads, size))
        self.norm = GatedNorm(gate, noise(size), 1e-6, False)
        self.gates = Gates(torch.randn(heads) - 2, noise(heads))
        self.states = torch.randn(1 + tokens, heads, size, size)
        self.windows = noise(1 + tokens, _HISTORY + sizes.drafts, channels).mT
        self.records = Records.allocate(
            sizes.batch, window, sizes.key_heads, self.states.shape[1:], torch.bfloat16
        )
        self.out = torch.full(gate.shape, torch.nan, dtype=torch.bfloat16)


class Speculation(Trial):
    """In the timed step every draft is accepted, which is the commit's worst case."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.batch, self.window, group = sizes.batch, sizes.drafts + 1, sizes.group
        copies = copies_for_cold_cache(sizes.batch * sizes.state_bytes, device)
        with device:
            self.layers = [_Layer(sizes) for _ in range(-(-copies // group) * group)]
            self.slots = (torch.randperm(self.batch * self.window) + 1).int().view(self.batch, -1)
            offsets = torch.arange(self.batch + 1).int() * self.window
            self.accepted = torch.full((self.batch,), self.window, dtype=torch.int32)
        self.rows = Rows(offsets, self.slots[:, 0].contiguous())
        self.plan = Plan.allocate(self.batch, device)
        self.groups = [
            (
                layers[0],
                LayerStack([(layer.states, *vars(layer.records).values()) for layer in layers]),
                LayerStack([(layer.windows,) for layer in layers]),
            )
            for layers in (self.layers[i : i + group] for i in range(0, len(self.layers), group))
        ]

    def stock(self) -> None:
        from vllm._custom_ops import fused_gdn_decode_post_conv_mtp

        for layer in self.layers:
            fused_gdn_decode_post_conv_mtp(
                *vars(layer.tokens).values(), layer.gates.a_log, layer.gates.dt_bias, self.slots,
                self.rows.query_start_loc, self.accepted, layer.states, layer.norm.gate,
                layer.norm.weight, layer.out,
            )  # fmt: skip

    def verify(self) -> None:
        for layer in self.layers:
            inputs = (layer.tokens, layer.gates, layer.states, self.rows, layer.records)
            gdn_verify(*inputs, layer.out, layer.norm)

    def commit(self, accepted: torch.Tensor | None = None) -> None:
        sampled = self.accepted if accepted is None else accepted
        for first, states, windows in self.groups:
            commit_windows(first.windows, _HISTORY, windows, sampled, self.rows, None, self.plan)
            commit_states(first.states, first.records, states, self.plan, self.batch)

    def compare(self) -> list[Gap]:
        layer, blocks = self.layers[-1], self.rows.blocks.long()
        states, windows = layer.states[blocks].double(), layer.windows[blocks]
        counts = [self.window - row % self.window for row in range(self.batch)]
        self.verify()
        self.commit(self.accepted.new_tensor(counts))

        outputs, kept = [], []
        for row, count in enumerate(counts):
            part = slice(row * self.window, (row + 1) * self.window)
            tokens = Tokens(*(tensor[part] for tensor in vars(layer.tokens).values()))
            plain, after = reference.decode(states[row], tokens, layer.gates)
            norm = replace(layer.norm, gate=layer.norm.gate[part])
            outputs.append(reference.gated_norm(plain, norm))
            kept.append(windows[row, :, count - 1 : count - 1 + _HISTORY])
            states[row] = after[count - 1]
        moved = layer.windows[blocks][..., :_HISTORY]
        return [
            Gap.between("outputs", layer.out, torch.cat(outputs), 2e-2),
            Gap.between("states", layer.states[blocks].flatten(2), states.flatten(2), 5e-5),
            Gap.between("conv windows", moved.mT, torch.stack(kept).mT, 1e-9),
        ]

    def us_a_layer(self, *parts: Any) -> float:
        return round(time_us(parts) * len(parts) / len(self.layers), 2)

    def ours_us(self) -> float:
        return self.us_a_layer(self.verify, self.commit)

    def stock_us(self) -> float:
        return self.us_a_layer(self.stock)


CHECKS = [
    Check(f"batch {sizes.batch}, {sizes.drafts} drafts", partial(Speculation, sizes))
    for sizes in (Sizes(32, 3), Sizes(16, 7))
]
