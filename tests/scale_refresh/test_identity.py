"""Block hashes, connectors and the encoder's cache across updates, in real engines on the CPU."""

from contextlib import ExitStack

import pytest
import torch

from harness.decoding import generate, random_prompts
from harness.engine import Engine
from support import dotcache_models
from support import weight_updates as updates
from support.checkpoints import TINY_QWEN3, write_checkpoint
from support.weight_updates import LOCAL, ON_CPU

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="runs vLLM's CPU worker")

PROMPT = random_prompts([18])
ARGUMENTS = ON_CPU | {"distributed_executor_backend": "uni", "environment": LOCAL}


def core(llm):
    return llm.llm_engine.engine_core.engine_core


def first_hash(llm, salt=None):
    """As the scheduler gets it; and as stock would have made it."""
    from vllm import SamplingParams
    from vllm.v1.request import Request

    hasher = core(llm).request_block_hasher
    request = Request(
        "probe", [7] * 130, SamplingParams(), None, cache_salt=salt, block_hasher=hasher
    )
    stock = request.block_hashes[0]
    core(llm).add_request(request)
    core(llm).abort_requests(["probe"])
    return request.block_hashes[0], stock


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_an_engine_with_no_feature_follows_vllms_own_update(tmp_path):
    """Its store is keyed by tokens, so it can neither serve nor take blocks after an update."""
    old, new = (
        dotcache_models.Checkpoint(tmp_path, "qwen3", seed, **TINY_QWEN3).path for seed in (0, 1)
    )
    store = tmp_path / "store"
    transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = {"shared_storage_path": str(store)}
    arguments = ARGUMENTS | {"kv_cache_dtype": "auto", "kv_transfer_config": transfer}
    with Engine(old, **arguments) as engine:
        engine.call(generate, PROMPT, 1)
        stored, (ours, stocks) = files_in(store), engine.call(first_hash)
        assert len(stored) == 2 and ours == stocks
        assert engine.call(lambda llm: core(llm).step_fn == core(llm).step)

        engine.call(updates.reload, new)
        (answer,) = engine.call(generate, PROMPT, 1)
        engine.call(generate, random_prompts([18], seed=1), 1)
        assert answer.cached_tokens == 0 and files_in(store) == stored
        assert engine.call(generate, PROMPT, 1)[0].cached_tokens == 16
        assert "ExampleConnector cannot tell one set" in engine.log.read_text()

        # A user's salts still keep their requests apart.
        assert len({engine.call(first_hash, salt)[0] for salt in (None, "a", "b")} | {stocks}) == 4


@pytest.mark.slow
def test_engines_that_took_the_same_update_share_their_hashes(checkpoints, tmp_path):
    same_scales = write_checkpoint(tmp_path, "qwen3", [0.2, 0.1], seed=9, **TINY_QWEN3)
    with ExitStack() as stack:
        a, b = (
            stack.enter_context(Engine(checkpoints[name], **ARGUMENTS))
            for name in ("per_head", "retrained")
        )
        a.call(lambda llm: (llm.sleep(level=0), llm.wake_up(), llm.apply_model(len_of_modules)))
        a.call(generate, [[2, 3]], 1)
        ours, stocks = a.call(first_hash)
        assert ours == stocks

        a.call(updates.reload, same_scales)
        first = a.call(first_hash)[0]
        a.call(updates.rpc, "load_layerwise", checkpoint=checkpoints["retrained"])
        a.call(generate, [[2, 3]], 1)
        b.call(updates.reload, checkpoints["retrained"])
        assert a.call(first_hash) == b.call(first_hash)
        assert b.call(first_hash)[0] not in (first, stocks)


def len_of_modules(model):
    return len([*model.modules()])


@pytest.mark.slow
def test_a_picture_that_was_seen_before_an_update_is_encoded_again(tmp_path):
    def describe(llm, prompt, picture):
        from vllm import SamplingParams

        inputs = {"prompt_token_ids": prompt, "multi_modal_data": {"image": picture}}
        (request,) = llm.generate(inputs, SamplingParams(temperature=0, max_tokens=1))
        return request.num_cached_tokens, request.outputs[0].finish_reason

    layers = {"layer_types": ["full_attention"] * 2, "query_pre_attn_scalar": 64}
    model = dotcache_models.ImageCheckpoint(tmp_path, tie_word_embeddings=True, **layers)
    ask = describe, [10, model.BEGIN, 7, 8], model.picture
    with dotcache_models.start(model.path, tmp_path, skip_tokenizer_init=False) as engine:
        assert [engine.call(*ask) for _ in range(2)] == [(0, "length"), (64, "length")]
        engine.call(updates.reload, model.path)
        assert engine.call(*ask) == (0, "length")
