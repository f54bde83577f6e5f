"""Stock speculation and RecoverSSM in the real engine, each against the same model in float32."""

from contextlib import ExitStack

import pytest

from harness.decoding import counter, distance, generate, random_prompts
from harness.engine import Engine
from support import together
from support.configs import model_folder
from support.float32 import Float32Model

# The checkpoint has no drafter. Accepting at random leaves the logprobs those of the context.
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
DRAFTS |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
ARGUMENTS = {"load_format": "auto", "speculative_config": DRAFTS, "disable_log_stats": False}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_5", "qwen4_exp"])
def test_no_further_from_float32_than_stock(name, tmp_path, device):
    folder = model_folder(tmp_path, name, vocab_size=together.VOCABULARY)
    exact = Float32Model(folder, device)
    # More requests than rows, and prompts in chunks, so that prefills join running batches.
    sizes = {"max_num_seqs": 12, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 2**30}
    lengths = [1, 2, 65, 257, 300, 513, 540, 570, *range(20, 180, 10)]
    prompts = random_prompts(lengths, vocabulary=together.VOCABULARY)
    with ExitStack() as stack:
        engines = [
            stack.enter_context(Engine(folder, use_replayssm=on, **ARGUMENTS | sizes))
            for on in (False, True)
        ]
        for engine in engines:
            engine.submit(generate, prompts, 192)
        stock, ours = (
            distance([*exact.rescore(prompts, answers)], answers)
            for answers in [engine.result() for engine in engines]
        )
        print(f"{name}: float32 to stock {stock}; float32 to ours {ours}")
        assert engines[1].call(counter, "vllm:spec_decode_num_accepted_tokens") > 1000
    assert stock.mean < 0.02  # So all three hold the same model.
    assert ours.mean <= 1.05 * stock.mean  # Each mean has a sampling error of about 2%.


@pytest.mark.slow
@pytest.mark.skipif(together.ON_GPU, reason="a GPU runs the real shapes")
def test_a_tiny_model_on_the_cpu_agrees_with_float32(tmp_path, device, monkeypatch):
    folder, arguments = together.prepare(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    exact, prompts = Float32Model(folder, device), random_prompts([3, 12], vocabulary=16)
    with Engine(folder, use_replayssm=True, **arguments | ARGUMENTS) as engine:
        answers = engine.call(generate, prompts, 12)
    gap = distance([*exact.rescore(prompts, answers)], answers)
    print(gap)
    assert gap.mean < 0.02
