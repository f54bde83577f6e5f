"""The command line. Each command imports torch and vLLM only when it runs."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from vllm_overlay.cli import compare, dotcache, info, plan, verify
from vllm_overlay.cli.status import cannot_run

MANIFEST = Path(__file__).parents[1] / "manifest.json"  # The build writes it.
_COMMANDS = {"info": info, "verify": verify, "compare": compare, "plan": plan, "dotcache": dotcache}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vllm-graft", description="Check and set up Graft.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP)
        command.set_defaults(parser=command)
        module.add_arguments(command)
    args, others = parser.parse_known_args(argv)
    # A command that starts an engine declares this default, and gets the flags that are not ours.
    if "engine_flags" in args:
        args.engine_flags = others
    elif others:
        args.parser.error(f"unrecognized arguments: {' '.join(others)}")

    try:
        build = json.loads(MANIFEST.read_bytes())
    except (OSError, ValueError) as error:
        return cannot_run(
            f"{MANIFEST} cannot be read ({error}). Install the wheel that ./build.sh makes, "
            "and keep the source checkout off Python's path."
        )
    return _COMMANDS[args.command].execute(args, build)
