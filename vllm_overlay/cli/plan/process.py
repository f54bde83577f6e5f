"""Starts the process that plans. It sees a described card, and never this machine's driver."""

import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from pathlib import Path

from vllm_overlay.cli.folder import temporary_folder
from vllm_overlay.cli.plan.results import Card, PlanError, Query, Recommendation
from vllm_overlay.cli.secrets import Secrets, redacted

_PACKAGE = "vllm_overlay.cli.plan.dry_run"
_PLUGIN = "graft_plan"


def make_plans(queries: Sequence[Query], card: Card) -> list[Recommendation | PlanError]:
    """Answers the queries in one process, so that they share the import of vLLM."""
    from vllm_overlay.cli.serving.processes import ProcessGroup  # `info` needs no package.

    try:
        secrets = [Secrets.of(query.flags) for query in queries]
    except ValueError as error:
        raise PlanError(str(error)) from None
    redact = partial(redacted, secrets=secrets)
    ours, theirs = Pipe()  # Queries and answers hold the flags, so they are in no file.
    with temporary_folder("graft-plan-") as folder, ours, theirs:
        (folder / "card").write_bytes(pickle.dumps(card))
        command, descriptors = ["-m", _PACKAGE, str(theirs.fileno())], [theirs.fileno()]
        group = ProcessGroup(folder / "log", command, _environment(folder), descriptors, redact)
        try:
            theirs.close()
            with suppress(EOFError, OSError):
                ours.send((queries, secrets))
                while group.root.poll() is None and not ours.poll(0.1):
                    pass  # A rank that outlives the process keeps the pipe open.
                if ours.poll():
                    return ours.recv()
            status = group.root.wait()
        finally:
            group.close()
            # vLLM's log would drown the answer. It shows if the user asks for it, or after a crash.
            if os.environ.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG":
                sys.stderr.write(group.read_log())
        end = group.read_log().splitlines()[-30:]
        raise PlanError("\n".join([f"planning stopped with status {status}.", *end]))


def _environment(folder: Path) -> dict[str, str]:
    """The folder gets a platform plugin, which no other process finds, and a driver's name."""
    plugin = folder / f"{_PLUGIN}-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text(f"Name: {_PLUGIN}\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text(
        f"[vllm.platform_plugins]\n{_PLUGIN} = {_PACKAGE}:platform_plugin\n"
    )
    # vLLM's extensions link to the driver, and say which kernels a card has only once they load.
    # Any library will do under that name: with lazy binding, nothing is looked up in it.
    (folder / "libcuda.so.1").symlink_to(_library_without_effects())

    environment = os.environ | {
        "GRAFT_PLAN_FOLDER": str(folder),
        "CUDA_VISIBLE_DEVICES": "",  # Only then does vLLM keep Triton without a driver.
        "VLLM_TARGET_DEVICE": "cuda",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HAS_FLASHINFER_CUBIN": "1",  # Or else vLLM looks for nvcc, and for NVIDIA's server.
        "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",  # Threads would not outlive a fork.
    }
    for name in ("TRITON_INTERPRET", "LD_BIND_NOW"):
        environment.pop(name, None)
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        environment[name] = os.pathsep.join(filter(None, [str(folder), environment.get(name)]))
    if "VLLM_PLUGINS" in environment:
        environment["VLLM_PLUGINS"] += f",{_PLUGIN}"
    return environment


def _library_without_effects() -> str:
    """The C library's maths, which every Python has loaded."""
    with open("/proc/self/maps") as maps:
        return next(line.split()[-1] for line in maps if "/libm.so" in line or "/libm-" in line)
