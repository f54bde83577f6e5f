"""verl's own worker extension and bucket transport, from PyPI, update an engine with an adapter."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from harness.decoding import counter, distance, random_prompts
from support import pairs
from support.checkpoints import kv_quantization
from support.dotcache_models import ON_GPU
from support.pair_models import VOCABULARY

pytestmark = pytest.mark.slow

# Without their own requirements, since verl's name another vLLM.
PACKAGES = (
    *("verl==0.9.1", "ray==2.61.0", "tensordict==0.16.2", "omegaconf==2.4.0", "orjson==3.13.0"),
    *("accelerate==1.16.0", "codetiming==1.4.0", "pyvers==0.2.3", "msgpack==1.2.4"),
)
ROLLOUT = "verl.workers.rollout.vllm_rollout"
PROMPTS, FEATURE = random_prompts([70], vocabulary=VOCABULARY), pairs.FEATURES["Scale refresh"]


def send(llm, weights, **options):
    from vllm.model_executor.models.utils import WeightsMapper

    # verl loads adapters by a name that upstream has since changed.
    WeightsMapper.get_unstacked_mapper = WeightsMapper.get_rename_mapper
    buckets = import_module(f"{ROLLOUT}.bucketed_weight_transfer")
    if not ON_GPU:  # verl knows only accelerators.
        calls = dict.fromkeys(("synchronize", "ipc_collect", "empty_cache"), lambda: None)
        buckets.get_torch_device = lambda: SimpleNamespace(**calls)
    (socket,) = llm.collective_rpc("_get_zmq_handle")
    sender = buckets.BucketedWeightSender(socket, bucket_size_mb=1, use_shm=True)
    trainer = ThreadPoolExecutor(1)  # It would wait for ever for a receiver that has failed.
    sent = trainer.submit(asyncio.run, sender.async_send_weights(weights.items()))
    llm.collective_rpc("update_weights_from_ipc", kwargs={"use_shm": True, **options})
    sent.result()


def ask_the_adapter(llm):
    from verl.workers.rollout.vllm_rollout import utils
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest(utils.VLLM_LORA_NAME, utils.VLLM_LORA_INT_ID, utils.VLLM_LORA_PATH)
    return pairs.ask(llm, PROMPTS, adapters=[adapter])


def capture_again(worker):
    """What a capture does to the adapters. The CPU has no graphs."""
    from vllm_overlay.common.weights.adapters import adapters_set_aside

    runner = worker.model_runner
    with adapters_set_aside(runner), runner.maybe_setup_dummy_loras(runner.lora_config):
        assert 1 in worker.list_loras()


def test_new_weights_and_scales_under_an_adapter_with_no_file(tmp_path):
    site = tmp_path / "verl"
    install = ["uv", "pip", "install", "--no-deps", "--python", sys.executable, "--target", site]
    subprocess.run([sys.executable, "-m", *install, *PACKAGES], check=True)
    arguments = FEATURE.arguments | {"site": site}
    arguments["hf_overrides"] = {"quantization_config": kv_quantization("tensor")}
    arguments["environment"] = {"VERL_RAY_JOB_ID": f"graft-{os.getpid()}"}
    arguments["worker_extension_cls"] = f"{ROLLOUT}.utils.vLLMColocateWorkerExtension"
    with pairs.Bench(tmp_path) as bench, bench.start(False, pairs.LORA, **arguments) as engine:
        judge, adapter = bench.stock(False, pairs.LORA), Path(bench.adapter)

        def gap(answers, *adapters):
            return distance(
                judge.call(pairs.score, PROMPTS, answers, adapters=adapters), answers
            ).mean

        def send_base(seed, scale):
            weights = load_file(Path(bench.for_text(False, seed).path, "model.safetensors"))
            for layer, kind in product((0, 1), "kv"):
                name = f"model.layers.{layer}.self_attn.{kind}_proj.{kind}_scale"
                weights[name] = torch.tensor([scale])
            engine.call(send, weights)

        config = json.loads((adapter / "adapter_config.json").read_text())
        tensors = load_file(adapter / "adapter_model.safetensors")
        engine.call(send, tensors, peft_config=config, base_sync_done=True)
        send_base(seed=1, scale=0.5)
        before = engine.call(ask_the_adapter)
        send_base(seed=0, scale=1 / 16)
        engine.call(lambda llm: llm.collective_rpc(capture_again))
        after = engine.call(ask_the_adapter)

        assert after[0].cached_tokens == 0
        assert gap(after, bench.adapter) < FEATURE.limit
        assert min(gap(after, None), gap(before, bench.adapter)) > 3 * FEATURE.limit
        assert engine.call(counter, "vllm:scale_refreshes", outcome="changed") == 2
