"""Selection, routing and counting, with vLLM's real config, attention layer and builder."""

import types

import pytest
import torch
from vllm import ModelRegistry, envs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention import selector
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from support.configs import batch_of, model_folder, one_rank, vllm_config
from vllm_overlay.common import metrics
from vllm_overlay.common.split_kv import reference
from vllm_overlay.fish_kvcache import selection
from vllm_overlay.fish_kvcache.backend import FishKVCacheBackend
from vllm_overlay.fish_kvcache.counters import Counts, read_counters
from vllm_overlay.fish_kvcache.fallbacks import Reason
from vllm_overlay.fish_kvcache.selection import ARCHITECTURE, SWITCH, Mode

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
FISH = AttentionBackendEnum.FISH_KVCACHE


def drafts(count):
    return {"speculative_config": {"method": "ngram", "num_speculative_tokens": count}}


@pytest.mark.parametrize(
    ("values", "mode"),
    [
        ("1 true YES On", Mode.ON),
        ("0 False no OFF disable Disabled", Mode.OFF),
        ("required REQUIRED", Mode.REQUIRED),
    ],
)
def test_the_switch(monkeypatch, values, mode):
    assert selection.mode() is Mode.ON
    for value in values.split():
        monkeypatch.setenv(SWITCH, value)
        assert selection.mode() is mode
        assert envs.compile_factors()[SWITCH] == value


@pytest.fixture
def asked_for(monkeypatch, tmp_path):
    """The backend that vLLM's selector asks the platform for, were that an H100."""
    hopper = types.SimpleNamespace(
        is_cuda=lambda: True, get_device_capability=lambda: DeviceCapability(9, 0)
    )
    monkeypatch.setattr(selection, "current_platform", hopper)
    monkeypatch.setattr(selector, "_cached_get_attn_backend", lambda backend, **_: backend)
    # As vllm-omni registers it; its slow model has Qwen3's shape.
    monkeypatch.setitem(
        ModelRegistry.models, ARCHITECTURE, ModelRegistry.models["Qwen3ForCausalLM"]
    )

    def ask(architecture=ARCHITECTURE, named=None, cache_dtype="auto"):
        config = vllm_config(model_folder(tmp_path, "qwen3", architectures=[architecture]))
        config.attention_config.backend = named
        with set_current_vllm_config(config):
            return selector.get_attn_backend(128, torch.bfloat16, cache_dtype)

    return ask


def test_it_is_the_default_for_fish_speech_alone(asked_for, monkeypatch):
    triton = AttentionBackendEnum.TRITON_ATTN
    assert asked_for() is FISH
    assert asked_for("Qwen3ForCausalLM") is None
    assert asked_for("Qwen3ForCausalLM", named=FISH) is FISH
    assert asked_for(named=triton) is triton
    assert asked_for(cache_dtype="fp8_e5m2") is None
    monkeypatch.setenv(SWITCH, "off")
    assert asked_for() is None


def test_required_refuses_another_backend(asked_for, monkeypatch):
    monkeypatch.setenv(SWITCH, "required")
    with pytest.raises(ValueError, match="--attention-backend is TRITON_ATTN"):
        asked_for(named=AttentionBackendEnum.TRITON_ATTN)
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        asked_for(cache_dtype="fp8_e5m2")


@pytest.mark.parametrize("value", ["", "2", "require"])
def test_any_other_value_is_refused(asked_for, monkeypatch, value):
    monkeypatch.setenv(SWITCH, value)
    with pytest.raises(ValueError, match=f"{SWITCH} is '{value}'"):
        asked_for()


class Group:
    """One attention layer and its builder."""

    def __init__(self, config, head_size=64, **layer):
        self.config = config
        with one_rank(config):
            self.layer = Attention(
                4, head_size, 0.1, 2, prefix="layers.0", attn_backend=FishKVCacheBackend, **layer
            )
            spec = self.layer.get_kv_cache_config(config).spec
            builder = FishKVCacheBackend.get_builder_cls()
            self.builder = builder(spec, ["layers.0"], config, torch.device("cpu"))
        self.layer.kv_cache = torch.randn(6, 2, 64, 2 * head_size).bfloat16()
        read_counters(reset=True)

    def build(self, queries, lengths, **fields):
        table = torch.arange(1, 6, dtype=torch.int32).repeat(len(queries), 1)
        return self.builder.build(0, batch_of(queries, lengths, table, **fields))


@pytest.fixture
def make_group(monkeypatch):
    # The CPU build has no FlashAttention to ask.
    monkeypatch.setattr(flash_attn, "flash_attn_supports_sinks", lambda: True, raising=False)
    monkeypatch.setattr(current_platform, "opaque_attention_op", lambda: False)
    return lambda arguments=None, **layer: Group(vllm_config("qwen3", **arguments or {}), **layer)


def test_a_verify_batch_goes_through_the_layer_to_our_kernel(make_group):
    group = make_group(drafts(2))
    query = torch.randn(4, 4, 64).bfloat16()
    with set_forward_context({"layers.0": group.build([3, 1], [200, 9])}, group.config):
        out = group.layer(query.flatten(1), None, None).view(4, 4, 64)
    keys, values = group.layer.kv_cache[1:].transpose(1, 2).flatten(0, 1).float().chunk(2, -1)
    for tokens, length in ((slice(0, 3), 200), (slice(3, 4), 9)):
        wanted = reference.attend(query[tokens].float(), keys[:length], values[:length], 0.1)
        torch.testing.assert_close(out[tokens].float(), wanted, atol=1e-2, rtol=1e-2)


def test_counters_and_their_reset(make_group, monkeypatch):
    monkeypatch.setenv(SWITCH, "required")  # A prefill is no error.
    group = make_group()
    metrics.collect()
    assert group.build([1, 30], [9, 30]).route is Reason.PREFILL
    metadata = group.build([1], [60])
    metadata.seq_lens += 200
    group.builder.update_draft_decode_metadata(metadata)
    group.builder.update_draft_decode_metadata(metadata)
    assert read_counters(reset=True) == Counts(1, 2, {"prefill": 1})
    assert read_counters() == Counts(0, 0, {})
    exported = {label: s.value for s in metrics.collect() for label in s.labels.values()}
    assert exported == {"short": 1, "long": 2, "prefill": 1}
    assert metrics.collect() is None


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        (Reason.SLIDING_WINDOW, {"per_layer_sliding_window": 64}),
        (Reason.SOFT_CAP, {"logits_soft_cap": 30.0}),
        (Reason.SINKS, {"sinks": torch.zeros(4)}),
        (Reason.ALIBI, {"alibi_slopes": [0.5] * 4}),
        (Reason.HEAD_SIZE, {"head_size": 96}),
        (Reason.QUERY_LENGTH, {"arguments": drafts(8)}),
    ],
)
def test_what_the_kernel_lacks_is_counted_or_refused(make_group, monkeypatch, reason, options):
    assert make_group(**options).build([1], [9]).route is reason
    assert read_counters() == Counts(0, 0, {reason.name.lower(): 1})
    monkeypatch.setenv(SWITCH, "required")
    with pytest.raises(ValueError, match=f"required.*{reason.value[:20]}"):
        make_group(**options)


def test_context_parallelism_falls_back():
    config = vllm_config("qwen3")
    config.parallel_config.prefill_context_parallel_size = 2
    with set_current_vllm_config(config):
        impl = FishKVCacheBackend.get_impl_cls()(4, 64, 0.1, 2, None, None, "auto")
    assert impl.reason is Reason.CONTEXT_PARALLEL


def test_what_only_a_batch_shows(make_group, monkeypatch):
    group = make_group()
    assert group.build([1], [9], causal=False).route is Reason.NON_CAUSAL
    assert group.build([1] * 9, [9] * 9).route is Reason.BATCH_SIZE
    monkeypatch.setenv(SWITCH, "required")
    with pytest.raises(ValueError, match="not plainly causal"):
        group.build([1], [9], causal=False)


def test_off_wins_over_the_named_backend(make_group, monkeypatch):
    monkeypatch.setenv(SWITCH, "0")
    assert make_group().build([1], [9]).route is Reason.DISABLED
