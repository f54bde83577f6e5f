"""The tests' side of `sized_engines`."""

import multiprocessing
import os
import shlex
import signal
from contextlib import contextmanager, suppress

import pytest
import torch

from harness import MODELS
from harness.engine import TIMEOUT_S, child_environment
from support import cpu_plugin
from vllm_overlay.cli.plan import cards, report
from vllm_overlay.cli.plan.process import make_plans
from vllm_overlay.cli.plan.results import PlanError, Query

ON_GPU = torch.cuda.device_count() > 0
MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""
# These need neither a tokenizer nor nvcc.
_COMMON = "--skip-tokenizer-init --gdn-prefill-backend triton --no-enable-flashinfer-autotune"


@contextmanager
def fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.sized_engines"])
    extra = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if not ON_GPU:
        extra = cpu_plugin.ENVIRONMENT | {"TORCHDYNAMO_DISABLE": "1"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in child_environment(extra).items():
            patch.setenv(name, value)
        yield context


def plans_of(cases):
    """By (model, flags), for this machine's GPU or else an H100."""
    requests = [
        Query(str(MODELS / model), shlex.split(f"{flags} {_COMMON}"), offers=False)
        for model, flags in cases
    ]
    return dict(zip(cases, make_plans(requests, cards.find(None)), strict=True))


def line_of(plan):
    if isinstance(plan, PlanError):
        raise plan
    return report.as_text(plan).splitlines()[-1]


def _run(words, pipe):
    from support import sized_engines

    sized_engines.run(words, pipe)


class SizedEngine:
    def __init__(self, forks, line, worker=None):
        words = shlex.split(line)
        if ON_GPU:
            words += ["--load-format", "dummy", "--moe-backend", "triton"]
            words += ["--kernel-config.enable_jit_warmup", "false"]
        else:
            words += ["--load-format", "unfilled", "-cc.custom_ops", '["none"]']
            words += ["--distributed-executor-backend", "uni"]
            worker = "ColdWorker"
        if worker:
            words += ["--worker-cls", f"support.sized_engines.{worker}"]
        self.pipe, theirs = forks.Pipe()
        self._process = forks.Process(target=_run, args=(words, theirs))
        self._process.start()
        theirs.close()

    def answer(self):
        assert self.pipe.poll(TIMEOUT_S), "the engine gave no answer"
        if isinstance(answer := self.pipe.recv(), Exception):
            raise answer
        return answer

    def go(self):
        self.pipe.send("go")
        return self

    def close(self):
        if self._process.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join()


def free_gib():
    """On the first GPU, without a CUDA context that would take some."""
    from vllm.third_party import pynvml

    pynvml.nvmlInit()
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    by_name = pynvml.nvmlDeviceGetHandleByUUID
    gpu = pynvml.nvmlDeviceGetHandleByIndex(int(first)) if first.isdigit() else by_name(first)
    return pynvml.nvmlDeviceGetMemoryInfo(gpu).free / 2**30
