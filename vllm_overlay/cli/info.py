"""`vllm-graft info`. It imports neither torch nor vLLM, so it works on a broken node too."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from vllm_overlay.cli.status import PASSED

HELP = "print the release, the features and the patches"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(args: argparse.Namespace, build: dict[str, Any]) -> int:
    print(json.dumps(build, indent=2) if args.json else "\n".join(describe(build)))
    return PASSED


def describe(build: dict[str, Any]) -> Iterator[str]:
    yield f"version   {build['version']}"
    yield f"upstream  vLLM {build['upstream']}"
    yield f"digest    {build['digest']}"
    yield f"features  {', '.join(build['features']) or 'none'}"
    yield f"patches   {len(build['patches'])}"
    width = max((len(patch["name"]) for patch in build["patches"]), default=0)
    for patch in build["patches"]:
        yield f"  {patch['name']:{width}}  {patch['subject']}"
