"""Starts the process that plans. It sees a described card, and never this machine's driver."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vllm_overlay.cli.plan.results import Card, Plan, PlanError, Request

_PACKAGE = "vllm_overlay.cli.plan.dry_run"
_PLUGIN = "graft_plan"


def make_plans(requests: Sequence[Request], card: Card) -> list[Plan | PlanError]:
    """Several requests share the time that importing vLLM takes."""
    with tempfile.TemporaryDirectory(prefix="graft-plan-") as name:
        folder = Path(name)
        (folder / "request").write_bytes(pickle.dumps((requests, card)))
        # vLLM's log would drown the answer. It shows if the user asks for it, or after a crash.
        shown = os.environ.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG"
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", _PACKAGE], env=_environment(folder),
                stdin=subprocess.DEVNULL, stdout=2 if shown else log, stderr=subprocess.STDOUT,
                process_group=0,
            )  # fmt: skip
        try:
            status = process.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With its ranks.
            process.wait()
        if not (folder / "answer").exists():
            end = (folder / "log").read_text(errors="replace").splitlines()[-30:]
            raise PlanError("\n".join([f"planning stopped with status {status}.", *end]))
        return pickle.loads((folder / "answer").read_bytes())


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
