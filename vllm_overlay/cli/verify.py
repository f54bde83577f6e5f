"""`vllm-graft verify`."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm_overlay.cli.status import CANNOT_RUN, FAILED, PASSED, cannot_run

HELP = "run the kernels against their references on every visible GPU"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Exits with {FAILED} if a check fails, or else {CANNOT_RUN} if a GPU cannot be checked."
    )
    parser.add_argument("features", nargs="*", metavar="FEATURE", help="default: all built in")


def execute(args: argparse.Namespace, build: dict[str, Any]) -> int:
    built = build["features"]
    if unknown := [name for name in args.features if name not in built]:
        args.parser.error(f"this build has no {unknown[0]}. It has: {', '.join(built)}.")
    from vllm_overlay.cli import node

    if len(gpus := node.visible_gpus()) > 1:
        command = [sys.executable, "-P", "-m", "vllm_overlay.cli", "verify", *args.features]
        return run_on_each(gpus, command)
    try:
        description = node.describe()
    except node.UnusableError as error:
        return cannot_run(f"{error} Nothing was checked.")
    from vllm_overlay.cli import runner

    print(f"Graft {build['version']} on {description}", flush=True)
    return PASSED if runner.run(runner.checks_of(args.features or built), node.DEVICE) else FAILED


def run_on_each(gpus: Sequence[str], command: Sequence[str]) -> int:
    """Side by side, with a process for each GPU: a CUDA error ends all work in its process."""

    def run(gpu: str) -> subprocess.CompletedProcess[str]:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace"
        )

    failed, unchecked = [], []
    with ThreadPoolExecutor(len(gpus)) as pool:
        for gpu, result in zip(gpus, pool.map(run, gpus), strict=True):
            print(f"GPU {gpu}:\n{result.stdout}", flush=True)
            for line in result.stderr.splitlines():
                print(f"GPU {gpu}: {line}", file=sys.stderr)
            if result.returncode == CANNOT_RUN:
                unchecked.append(gpu)
            elif result.returncode != PASSED:  # Also a crash, which prints no row.
                failed.append(gpu)
    summary = [f"{len(gpus) - len(failed) - len(unchecked)} of {len(gpus)} GPUs passed."]
    for what, some in (("Failed", failed), ("Not checked", unchecked)):
        if some:
            summary.append(f"{what}: GPU {', '.join(some)}.")
    print(*summary)
    return FAILED if failed else CANNOT_RUN if unchecked else PASSED
