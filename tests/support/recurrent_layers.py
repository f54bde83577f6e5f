"""Real GDN and PLE layers with their builders, and what they should compute."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.worker.utils import AttentionGroup

from harness import model_folder
from harness.weights import seed_weights
from support.configs import batch_of, one_rank, vllm_config
from vllm_overlay.recoverssm.gdn.ops import reference
from vllm_overlay.recoverssm.gdn.ops.tensors import GatedNorm, Gates, Tokens
from vllm_overlay.recoverssm.hooks import ple_layer_class
from vllm_overlay.recoverssm.protocol import bind_layers

BLOCK_SIZE, MAX_QUERY_LEN, DILATION = 8, 4, 3
SMALL = {"hidden_size": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SMALL |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def ple_layer(config):
    """The real layer, less its n-gram embedding, which needs CUDA."""
    sizes = {"hidden_size": 16, "hc_count": 2, "ple_embed_dim": 16, "ple_conv_kernel_size": 4}
    text = SimpleNamespace(**sizes, ngram_size=DILATION, rms_norm_eps=1e-6)
    with patch("vllm.models.qwen4_exp.nvidia.ple_layer.Qwen4ExpNGramEmbedding", torch.nn.Identity):
        layer = ple_layer_class(config)(text, vllm_config=config, prefix="layers.0.ple")
    layer.conv1d.weight.normal_()
    return layer


def config_for(
    folder, prefix_caching=True, max_capture_tokens=256, verifies_drafts=True, **arguments
):
    config = vllm_config(
        model_folder(folder, "qwen3_5", **SMALL),
        dtype="float16",
        use_replayssm=True,
        speculative_config={"method": "ngram", "num_speculative_tokens": MAX_QUERY_LEN - 1},
        enable_prefix_caching=prefix_caching,
        **arguments,
    )
    config.speculative_config.prefill_skip_draft_verification = not verifies_drafts
    config.cache_config.mamba_ssm_cache_dtype = "float32"
    # Unlike the spec's, as when another group shrinks it.
    config.cache_config.block_size = 4
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config.prefill_cudagraph_capture_token_sizes = [max_capture_tokens]
    config.compilation_config.max_cudagraph_capture_size = 256
    return config


class Model:
    """A GDN layer and a PLE layer, each in its cache group."""

    def __init__(self, config, block_size=BLOCK_SIZE):
        self.config = config
        with one_rank(config):
            text = config.model_config.hf_text_config
            self.gdn = QwenGatedDeltaNetAttention(text, config, "layers.0.gdn")
            seed_weights(self.gdn)
            self.spec = replace(self.gdn.get_kv_cache_config(config).spec, block_size=block_size)
            self.bind()
            self.ple = ple_layer(config)
            self.ple.bind_kv_cache(self.pages())
            self.slots, self.planner = bind_layers(config, torch.device("cpu"))
            ple_spec = replace(self.spec, mamba_type=MambaAttentionBackendEnum.SHORT_CONV)
            self.groups = [
                AttentionGroup(self.gdn.get_attn_backend(), [self.gdn.prefix], self.spec, 0),
                AttentionGroup(self.ple.get_attn_backend(), [self.ple.prefix], ple_spec, 1),
            ]
            for group in self.groups:
                group.create_metadata_builders(config, torch.device("cpu"))
        self.builders = [group.get_metadata_builder() for group in self.groups]

    def pages(self):
        return torch.zeros(8, 1, 1, self.spec.page_size_bytes, dtype=torch.int8)

    def bind(self):
        self.gdn.bind_kv_cache(self.pages())

    def twin(self):
        """A second GDN layer with the same weights, and the builder of its own group."""
        with one_rank(self.config):
            text = self.config.model_config.hf_text_config
            twin = type(self.gdn)(text, self.config, "layers.1.gdn")
            twin.load_state_dict(self.gdn.state_dict())
            twin.bind_kv_cache(self.pages())
            self.slots, self.planner = bind_layers(self.config, torch.device("cpu"))
            for group in self.groups:
                group.create_metadata_builders(self.config, torch.device("cpu"))
            self.builders = [group.get_metadata_builder() for group in self.groups]
            builder = type(self.builders[0])
            return twin, builder(self.spec, [twin.prefix], self.config, torch.device("cpu"))

    def begin_step(self, indices, is_prefilling):
        self._indices = torch.tensor(indices, dtype=torch.int32)
        self.slots.begin_step(np.array(indices), np.array(is_prefilling))

    def build(self, lengths, seq_lens, table, drafts, plans=True):
        batch = batch_of(lengths, seq_lens, torch.tensor(table, dtype=torch.int32))
        batch.is_prefilling = torch.tensor(drafts) < 0
        # What vLLM passes without prefix caching, and what must not become an offset.
        stale = torch.full((len(lengths),), 3, dtype=torch.int32)
        extra = {"num_accepted_tokens": stale, "num_decode_draft_tokens_cpu": torch.tensor(drafts)}
        metadata = [builder.build(0, batch, **extra) for builder in self.builders]
        if plans:
            self.planner.record_step()
        return metadata

    def forward(self, metadata, inputs, mode=CUDAGraphMode.NONE):
        qkv, b, a, gate, ple_input = inputs
        gdn_out, ple_out = torch.full_like(gate, torch.nan), torch.ones_like(ple_input)
        by_layer = {self.gdn.prefix: metadata[0], self.ple.prefix: metadata[1]}
        with set_forward_context(by_layer, self.config, cudagraph_runtime_mode=mode):
            self.gdn._forward_core_fused_norm(qkv, b, a, gate, gdn_out)
            self.ple._short_conv(ple_input, ple_out, -ple_out)  # The two residuals cancel.
        return gdn_out, ple_out

    def commit(self, sampled):
        """Returns each row's running column, as vLLM then holds it."""
        columns, accepted = torch.full((2, 8), -1, dtype=torch.int32)
        self.planner.sampled_tokens = torch.zeros(len(sampled), MAX_QUERY_LEN, dtype=torch.int64)
        sampled = torch.tensor(sampled, dtype=torch.int32)
        self.planner.commit_step(
            sampled, self._indices, state_indices=columns, num_accepted_tokens=accepted
        )
        return columns[self._indices].tolist()

    def inputs(self, count):
        heads, channels = len(self.gdn.A_log), len(self.gdn.conv1d.weight)
        shapes = [(channels,), (heads,), (heads,), (heads, 16), (32,)]
        return [torch.randn(count, *shape).half() for shape in shapes]

    def expected(self, inputs):
        """The outputs and GDN states for a request's whole history."""

        def conv(x, weights, dilation):
            padded = F.pad(x.double().T, (3 * dilation, 0))
            weights = weights.double().view(-1, 1, 4)
            return F.silu(F.conv1d(padded, weights, dilation=dilation, groups=len(weights))).T

        qkv, b, a, gate, ple_input = inputs
        tokens = Tokens(conv(qkv, self.gdn.conv1d.weight, 1), a, b)
        empty = torch.zeros(self.gdn.get_state_shape()[1], dtype=torch.float64)
        outputs, states = reference.decode(empty, tokens, Gates(self.gdn.A_log, self.gdn.dt_bias))
        outputs = reference.gated_norm(outputs, GatedNorm(gate, self.gdn.norm.weight, 1e-6, False))
        return outputs, conv(ple_input, self.ple.conv1d.weight, DILATION), states

    def caches(self):
        return (*self.gdn.kv_cache, *self.ple.kv_cache)


def assert_near(actual, expected):
    assert (actual.double() - expected).norm() < 5e-3 * expected.norm()
