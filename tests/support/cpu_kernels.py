"""Upstream's GPU kernels on the CPU: in PyTorch, where Triton's interpreter cannot run them."""

import importlib.util
from itertools import pairwise
from unittest.mock import patch

import torch
import torch.nn.functional as F


def as_on_a_gpu(function):
    from vllm.platforms import current_platform

    return patch.object(current_platform, "is_cpu", lambda: False)(function)


def triton_conv():
    """Stock's short conv for decoding, which its module replaces on the CPU platform."""
    from vllm.model_executor.layers.mamba.ops import causal_conv1d
    from vllm.platforms import current_platform

    with patch.object(current_platform, "is_cpu", lambda: False):
        module = importlib.util.module_from_spec(causal_conv1d.__spec__)
        causal_conv1d.__spec__.loader.exec_module(module)
    return module.causal_conv1d_update


def flash_attn_varlen_func(*, q, k, v, out, cu_seqlens_q, softmax_scale, causal, **options):
    log_sums = torch.full((q.shape[1], len(q)), -torch.inf)
    q_scale, k_scale, v_scale = (
        1.0 if (scale := options.get(f"{kind}_descale")) is None else scale.max() for kind in "qkv"
    )
    for row, (start, end) in enumerate(pairwise(cu_seqlens_q.tolist())):
        if (table := options.get("block_table")) is None:
            place = slice(*options["cu_seqlens_k"][row : row + 2].tolist())
        else:
            positions = torch.arange(options["seqused_k"][row])
            place = (table[row, positions // k.shape[1]].long(), positions % k.shape[1])
        keys, values = (
            tensor[place].float().repeat_interleave(q.shape[1] // k.shape[-2], dim=1)
            for tensor in (k, v)
        )
        scores = torch.einsum("qhd,nhd->hqn", q[start:end].float(), keys)
        scores *= softmax_scale * q_scale * k_scale
        if cap := options.get("softcap"):
            scores = cap * (scores / cap).tanh()
        # How far each key lies before each query.
        behind = torch.arange(len(keys) - (end - start), len(keys))[:, None] - torch.arange(
            len(keys)
        )
        if (slopes := options.get("alibi_slopes")) is not None:
            scores -= slopes[:, None, None] * behind
        if causal:
            scores.masked_fill_(behind < 0, -torch.inf)
        if (window := (options.get("window_size") or (-1, -1))[0]) >= 0:
            scores.masked_fill_(behind > window, -torch.inf)
        log_sums[:, start:end] = sums = scores.logsumexp(-1)
        weights = scores.softmax(-1)
        if (sinks := options.get("s_aux")) is not None:
            weights *= (sums - sinks[:, None]).sigmoid()[:, :, None]
        out[start:end] = torch.einsum("hqn,nhd->qhd", weights, values) * v_scale
        if table is None:  # Versions 3 and 4 read whole tiles, and weigh the excess by 0.
            excess = v[place.stop : place.stop + -len(keys) % 192].float()
            out[start:end] += (0 * excess).sum()
    return (out, log_sums) if options.get("return_softmax_lse") else out


def reshape_and_cache_flash(key, value, key_cache, value_cache, slots, dtype, k_scale, v_scale):
    written = (slots >= 0).nonzero()[:, 0]
    place = (slots[written] // key_cache.shape[1], slots[written] % key_cache.shape[1])
    for tokens, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        tokens = tokens[written]
        if dtype.startswith("fp8"):
            tokens = (tokens.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        cache[place] = tokens.view(cache.dtype)


def chunk_gated_delta_rule(*, q, k, v, g, beta, initial_state, cu_seqlens, **options):
    q, k = (t[0].float().repeat_interleave(v.shape[2] // t.shape[2], dim=1) for t in (q, k))
    out = options.get("core_attn_out")
    out = torch.empty_like(v) if out is None else out.view(-1)[: v.numel()].view_as(v)
    states = initial_state.float().clone()
    offsets = options.get("checkpoint_offsets")
    for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = states[row]
        for t in range(start, end):
            state *= g[0, t, :, None, None].exp()
            update = beta[0, t, :, None] * (v[0, t] - torch.einsum("hvk,hk->hv", state, k[t]))
            state += update[:, :, None] * k[t, :, None, :]
            out[0, t] = torch.einsum("hvk,hk->hv", state, q[t]) * k.shape[-1] ** -0.5
            if offsets is not None and t + 1 - start == offsets[row]:
                options["checkpoint_state"][row] = state
    return out, states


def fused_moe(out, x, w13, w2, w13_bias, w2_bias, weights, experts, activation, isa, weighted):
    weights = torch.ones_like(weights) if weighted else weights  # The input has them already.
    out.zero_()
    for expert in range(len(w13)):
        biases = [None if bias is None else bias[expert].float() for bias in (w13_bias, w2_bias)]
        both = F.linear(x.float(), w13[expert].float(), biases[0])
        if activation == "swigluoai":
            gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
            hidden = gate * (1.702 * gate).sigmoid() * (up + 1)
        else:
            gate, up = both.chunk(2, dim=-1)
            hidden = getattr(F, activation)(gate) * up
        share = (weights * (experts == expert)).sum(-1, keepdim=True)
        out += share * F.linear(hidden, w2[expert].float(), biases[1])


def mla_decode(out, query, cache, scale, block_table, seq_lens):
    for row, length in enumerate(seq_lens.tolist()):
        latents = cache[block_table[row].long()].flatten(0, -2)[:length].float()
        weights = (query[row].float() @ latents.T * scale).softmax(-1)
        out[row] = weights @ latents[:, : out.shape[-1]]
