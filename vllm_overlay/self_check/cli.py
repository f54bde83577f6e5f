"""The command line. `info` imports neither torch nor vLLM, so it works on a broken node too."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# Written by the build; see scripts/graft_tool/manifest.py.
MANIFEST = Path(__file__).parents[1] / "manifest.json"
# The exit status. Wrong usage is 2.
PASSED, FAILED, CANNOT_RUN = 0, 1, 3


def describe(build: dict[str, Any]) -> Iterator[str]:
    yield f"version   {build['version']}"
    yield f"upstream  vLLM {build['upstream']}"
    yield f"digest    {build['digest']}"
    yield f"features  {', '.join(build['features']) or 'none'}"
    yield f"patches   {len(build['patches'])}"
    width = max((len(patch["name"]) for patch in build["patches"]), default=0)
    for patch in build["patches"]:
        yield f"  {patch['name']:{width}}  {patch['subject']}"


def _verify(version: str, features: Sequence[str]) -> int:
    from vllm_overlay.self_check import node

    try:
        description = node.describe()
    except node.UnusableError as error:
        return _cannot_run(f"{error} Nothing was checked.")
    from vllm_overlay.self_check import verify

    print(f"Graft {version} on {description}", flush=True)
    return PASSED if verify.run(verify.checks_of(features), node.DEVICE) else FAILED


def _cannot_run(reason: str) -> int:
    print(f"vllm-graft: {reason}", file=sys.stderr)
    return CANNOT_RUN


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vllm-graft", description="Check this Graft install.")
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", help="print the release, the features and the patches")
    info.add_argument("--json", action="store_true", help="print JSON")
    verify = commands.add_parser(
        "verify",
        help="run the kernels against their references on the first visible GPU",
        epilog=f"Exits with {FAILED} if a check fails, and {CANNOT_RUN} if none can run.",
    )
    verify.add_argument("features", nargs="*", metavar="FEATURE", help="default: all built in")
    args = parser.parse_args(argv)

    try:
        build = json.loads(MANIFEST.read_bytes())
    except (OSError, ValueError) as error:
        return _cannot_run(
            f"{MANIFEST} cannot be read ({error}). Install the wheel that ./build.sh makes, "
            "and keep the source checkout off Python's path."
        )
    if args.command == "info":
        print(json.dumps(build, indent=2) if args.json else "\n".join(describe(build)))
        return PASSED
    if unknown := [name for name in args.features if name not in build["features"]]:
        verify.error(f"this build has no {unknown[0]}. It has: {', '.join(build['features'])}.")
    return _verify(build["version"], args.features or build["features"])
