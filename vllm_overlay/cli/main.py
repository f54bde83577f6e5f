"""The command line. Each command imports torch and vLLM only when it runs."""

import argparse
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from vllm_overlay.cli import compare, dotcache, info, plan, verify
from vllm_overlay.cli.flags.words import flag_in, with_dotted_values
from vllm_overlay.cli.secrets import Secrets, refuse_credentials, refuse_dashed_key
from vllm_overlay.cli.status import PASSED, cannot_run

MANIFEST = Path(__file__).parents[1] / "manifest.json"  # The build writes it.
_COMMANDS = {"info": info, "verify": verify, "compare": compare, "plan": plan, "dotcache": dotcache}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _execute(_parse(with_dotted_values(sys.argv[1:] if argv is None else argv)))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parse(words: list[str]) -> argparse.Namespace:
    class RedactingParser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            super().error(Secrets(words).redact(message))

    parser = RedactingParser(prog="vllm-graft", description="Check and set up Graft.")
    parser.add_argument("--version", action="store_true", help="print the wheel's version")
    parser.set_defaults(parser=parser)
    commands = parser.add_subparsers(dest="command")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP)
        command.set_defaults(parser=command)
        module.add_arguments(command)
    try:
        refuse_dashed_key(words)
    except ValueError as error:
        parser.error(str(error))
    args, others = parser.parse_known_args(words)
    if not (args.command or args.version):
        parser.error(f"name a command: {', '.join(_COMMANDS)}.")
    # A command that starts an engine declares this default, and gets the flags that are not ours.
    if "engine_flags" in args:
        args.engine_flags = others
        try:
            _check_model(args.model, words, others)
        except ValueError as error:
            args.parser.error(str(error))
    elif others:
        flags = [*filter(None, map(flag_in, others))]  # A value may be a secret.
        args.parser.error(f"unrecognized arguments: {' '.join(flags) or 'a word too many'}")
    return args


def _check_model(model: str, words: list[str], engine_flags: list[str]) -> None:
    """Refuses a flag's value in the model's place: it would be shown, and sent to the hub."""
    before = words[words.index(model, 1) - 1]
    if model.startswith("-") or (before in engine_flags and re.fullmatch("-[^=]*", before)):
        raise ValueError("name the model first, and then vLLM's flags.")
    refuse_credentials("the model's address", model)


def _execute(args: argparse.Namespace) -> int:
    try:
        build = json.loads(MANIFEST.read_bytes())
    except (OSError, ValueError) as error:
        return cannot_run(
            f"{MANIFEST} cannot be read ({error}). Install the wheel that ./build.sh makes, "
            "and keep the source checkout off Python's path."
        )
    if args.version:
        print(build["version"])
        return PASSED
    return _COMMANDS[args.command].execute(args, build)
