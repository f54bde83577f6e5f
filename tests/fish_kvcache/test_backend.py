"""Selection, routing and counting, with vLLM's real config, attention layer and builder."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backends import flash_attn

from support.configs import batch_of, one_rank, vllm_config
from vllm_overlay.common import metrics
from vllm_overlay.common.split_kv import reference
from vllm_overlay.fish_kvcache.backend import FishKVCacheBackend
from vllm_overlay.fish_kvcache.counters import Counts, read_counters
from vllm_overlay.fish_kvcache.fallbacks import Reason
from vllm_overlay.fish_kvcache.selection import SWITCH

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")


def drafts(count):
    return {"speculative_config": {"method": "ngram", "num_speculative_tokens": count}}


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
