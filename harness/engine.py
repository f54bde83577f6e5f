"""Real engines, each in a process of its own, so that several start side by side.

    with Engine("qwen3") as stock, Engine("qwen3", kv_cache_dtype="fp8") as other:
        stock.call(generate, prompts, 32)

`call` runs a function on the `LLM` in that process. A single rank's worker lives there too.
"""

import importlib
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle

from harness import MODELS
from harness.processes import new_log
from vllm_overlay.cli.serving.processes import ProcessGroup

# These let engines share a card, and need neither a tokenizer nor nvcc.
DEFAULT_ARGUMENTS = {
    "load_format": "seeded",
    "worker_extension_cls": "harness.weights.WorkerExtension",
    "skip_tokenizer_init": True,
    "max_model_len": 2048,
    "max_num_seqs": 32,
    "kv_cache_memory_bytes": 2**31,
    "gpu_memory_utilization": 0.02,
    "gdn_prefill_backend": "triton",
    "moe_backend": "triton",
    "enable_flashinfer_autotune": False,
    "kernel_config": {"enable_jit_warmup": False},
}
# Stock speculation on a hybrid at its best.
UPSTREAMS_RING: dict[str, Any] = {"use_replayssm": True, "additional_config": {"recoverssm": False}}
TIMEOUT_S = float(os.environ.get("GRAFT_ENGINE_TIMEOUT", 900))
Result = TypeVar("Result")


class EngineError(RuntimeError):
    pass


def child_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """A child imports what this process would."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(extra or {})}


class Engine:
    """Returns at once; the first `call` waits for start-up.

    A `lazy` one imports vLLM at once, and leaves the GPU and its files alone until that call.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        lazy: bool = False,
        environment: Mapping[str, str] | None = None,
        **arguments: object,
    ) -> None:
        self._pipe, theirs = Pipe()
        variables = child_environment(
            {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(environment or {})}
        )
        with theirs:
            command = ["-m", "harness.engine", str(theirs.fileno())]
            self._group = ProcessGroup(
                new_log(Path(model).name), command, variables, [theirs.fileno()]
            )
        self.log = self._group.log
        self._pipe.send((str(MODELS / model), DEFAULT_ARGUMENTS | arguments, lazy))

    def submit(
        self, function: Callable[..., object], *arguments: object, **keywords: object
    ) -> None:
        module = sys.modules[function.__module__]
        if not function.__module__.startswith("harness."):
            cloudpickle.register_pickle_by_value(module)  # Tests and scripts cannot be imported.
        try:
            self._pipe.send_bytes(cloudpickle.dumps((function, arguments, keywords)))
        except OSError:
            raise self._error("died") from None

    def result(self) -> Any:
        try:
            if not self._pipe.poll(TIMEOUT_S):
                self._group.close()
                raise self._error(f"gave no answer in {TIMEOUT_S:.0f} s")
            succeeded, value = cloudpickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            raise self._error("died") from None
        if not succeeded:
            raise EngineError(value)
        return value

    def call(
        self, function: Callable[..., Result], *arguments: object, **keywords: object
    ) -> Result:
        self.submit(function, *arguments, **keywords)
        return self.result()

    def close(self) -> None:
        self._group.close()
        self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _error(self, what: str) -> EngineError:
        return EngineError(f"the engine {what}. {self._group.end_of_log()}")


def _serve(pipe: Connection) -> None:
    from vllm import LLM, EngineArgs

    model, arguments, lazy = pipe.recv()
    if lazy:
        EngineArgs(model, skip_tokenizer_init=True).create_model_config()  # Looks up its class.
        for module in ("vllm.v1.worker.gpu_worker", "vllm.v1.worker.gpu.model_runner"):
            importlib.import_module(module)
        pipe.poll(None)
    llm = LLM(model, **arguments)
    while True:
        function, positional, keywords = cloudpickle.loads(pipe.recv_bytes())
        try:
            answer = (True, function(llm, *positional, **keywords))
        except Exception:
            answer = (False, traceback.format_exc())
        pipe.send_bytes(cloudpickle.dumps(answer))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
