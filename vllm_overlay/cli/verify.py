"""`vllm-graft verify`."""

import argparse
from typing import Any

from vllm_overlay.cli.status import CANNOT_RUN, FAILED, PASSED, cannot_run
from vllm_overlay.common import aliases

__getattr__ = aliases.moved_names(__name__)

HELP = "run the kernels against their references on the first visible GPU"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Exits with {FAILED} if a check fails, and {CANNOT_RUN} if none can run."
    parser.add_argument("features", nargs="*", metavar="FEATURE", help="default: all built in")


def execute(args: argparse.Namespace, build: dict[str, Any]) -> int:
    built = build["features"]
    if unknown := [name for name in args.features if name not in built]:
        args.parser.error(f"this build has no {unknown[0]}. It has: {', '.join(built)}.")
    from vllm_overlay.cli import node

    try:
        description = node.describe()
    except node.UnusableError as error:
        return cannot_run(f"{error} Nothing was checked.")
    from vllm_overlay.cli import runner

    print(f"Graft {build['version']} on {description}", flush=True)
    return PASSED if runner.run(runner.checks_of(args.features or built), node.DEVICE) else FAILED
