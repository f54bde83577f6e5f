"""An executor whose ranks are forks of this process, in real process groups on the loopback."""

import gc
import importlib
import multiprocessing
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.v1.executor import Executor

from vllm_overlay.cli.plan.dry_run import folder
from vllm_overlay.cli.plan.dry_run.meta import without_cuda
from vllm_overlay.cli.plan.dry_run.worker import MetaWorker

_FORK = multiprocessing.get_context("fork")


class RankError(Exception):
    """The message of a rank's exception, and whether it is of a kind with which vLLM refuses."""

    def __init__(self, message: str, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal


class ForkExecutor(Executor):
    """The first rank of each pipeline stage builds its layers, and answers for the stage."""

    def _init_executor(self) -> None:
        parallel = self.parallel_config
        self._stage_size = parallel.world_size // parallel.pipeline_parallel_size
        self._pipes: list[Connection] = []
        self._ranks = []
        store = f"{tempfile.mkdtemp(dir=folder())}/store"
        for rank in range(parallel.world_size_across_dp):
            theirs = None
            if rank < parallel.world_size and rank % self._stage_size == 0:
                ours, theirs = _FORK.Pipe()
                self._pipes.append(ours)
            process = _FORK.Process(target=_run_rank, args=(self.vllm_config, rank, store, theirs))
            process.start()
            self._ranks.append(process)
            if theirs is not None:
                theirs.close()

    def collective_rpc(
        self,
        method: str | Callable[..., object],
        timeout: float | None = None,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
        non_block: bool = False,
    ) -> list[Any]:
        answers = self.ask_stages(method, *args, **kwargs or {})
        return [answer for answer in answers for _ in range(self._stage_size)]

    def ask_stages(self, method: object, *args: object, **kwargs: object) -> list[Any]:
        try:
            for pipe in self._pipes:
                pipe.send((method, args, kwargs))
            answers = [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError):
            raise RankError("a rank's process died") from None
        if error := next((answer for answer in answers if isinstance(answer, RankError)), None):
            raise error
        return answers

    def check_health(self) -> None:
        """A call finds a dead rank."""

    def shutdown(self) -> None:
        """What the ranks had to import is imported here, so that the next ones inherit it."""
        modules: list[list[str]] = []
        with suppress(RankError):
            modules = self.ask_stages(_modules)
        for process in self._ranks:
            process.kill()
            process.join()
        for name in (name for names in modules for name in names if name not in sys.modules):
            with suppress(ImportError, RuntimeError):  # Some make a CUDA tensor.
                importlib.import_module(name)


def _modules(worker: MetaWorker) -> list[str]:
    return [name for name in sys.modules if name.startswith("vllm")]


def is_refusal(error: Exception) -> bool:
    """Whether vLLM raised it on purpose. It also asserts, as that the ranks divide the heads."""
    kinds = (ValueError, AssertionError, NotImplementedError)
    return isinstance(error, kinds) and "meta tensor" not in str(error).lower()


def message_of(error: Exception) -> str:
    """The error's message, or the line of a bare assertion."""
    where = traceback.extract_tb(error.__traceback__)[-1]
    return str(error) or f"`{where.line}` fails in {where.filename}."


def _run_rank(vllm_config: VllmConfig, rank: int, store: str, pipe: Connection | None) -> None:
    gc.freeze()
    parallel = vllm_config.parallel_config
    size = parallel.world_size_across_dp
    # vLLM would meet its other ranks at the addresses that the flags give.
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    elastic, parallel.enable_elastic_ep = parallel.enable_elastic_ep, False
    with set_current_vllm_config(vllm_config):
        init_distributed_environment(parallel.world_size, rank, local_rank=0, backend="gloo")
        ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size,
            parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size,
        )  # fmt: skip
        torch.distributed.barrier()
        parallel.enable_elastic_ep = elastic
        if pipe is None:
            return
        worker = MetaWorker(vllm_config, rank)
        with without_cuda():
            while True:
                method, args, kwargs = pipe.recv()
                try:
                    call = (
                        getattr(worker, method)
                        if isinstance(method, str)
                        else partial(method, worker)
                    )
                    pipe.send(call(*args, **kwargs))
                except Exception as error:
                    traceback.print_exc()
                    pipe.send(RankError(message_of(error), is_refusal(error)))
