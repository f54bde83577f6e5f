"""`vllm-graft compare`. These are its own options; the others are vLLM's."""

import argparse
import math
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from vllm_overlay.cli.secrets import Secrets, redacted
from vllm_overlay.cli.status import FAILED, PASSED

HELP = "measure your model with and without Graft's flags"
_EPILOG = """Other flags are those of `vllm serve`, and the dataset options of `vllm bench serve`,
such as --dataset-name sharegpt --dataset-path FILE. Stock gets them without those that turn on a
feature. If none does, the flags that `vllm-graft plan` recommends are added."""


def _at_least(least: int, kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"it must be {least} or more")
        return value

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev, parser.epilog = False, _EPILOG
    parser.set_defaults(engine_flags=[])
    count: dict[str, Any] = {"type": _at_least(1), "metavar": "N"}
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--stock-flags", default="", metavar="'FLAGS'", help="for stock alone, such as its tuning")
    add("--only", choices=["speed", "quality"], help="leave the other part out")
    add("--out", type=Path, metavar="DIR", help="for the JSON, the chart and the logs")
    add("--text", type=Path, metavar="FILE", help="UTF-8, for quality and the built-in traffic")
    add = parser.add_argument_group("speed").add_argument
    add("--traffic", choices=["requests", "conversations"], help="built in; default: requests")
    add("--max-concurrency", **count, default=32, help="the clients; default: 32")
    add("--num-prompts", **count, help="sets the run's length; default: 16 for each client")
    add("--temperature", type=_at_least(0, float), metavar="X", default=0, help="default: 0")
    add("--input-len", **count, help="mean tokens of a prompt or an opening; default: 1024")
    add("--output-len", **count, help="mean tokens of an answer; default: 256")
    add("--shared-len", type=_at_least(0), metavar="N", help="tokens that all prompts start with")
    add("--conversations", **count, help="open at once; default: three for each client")
    add("--turns", **count, help="of a conversation; default: 8")
    add("--question-len", **count, help="mean tokens that a turn adds; default: 100")
    add("--backend", choices=["openai", "openai-chat"], help="for a dataset; images need chat")
    add = parser.add_argument_group("quality").add_argument
    add("--positions", **count, default=1024, help="of the text to score; default: 1024")
    add("--context", type=_at_least(16), metavar="N", help="the longest; default: up to 8192")


def execute(args: argparse.Namespace, build: dict[str, Any]) -> int:
    stopped_by = signal.SIGINT

    def stop(number: int, frame: FrameType | None) -> None:
        """Stops as Ctrl-C does, for which an event loop has a handler of its own."""
        nonlocal stopped_by
        stopped_by = signal.Signals(number)
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(number, frame)

    earlier = signal.signal(signal.SIGTERM, stop)
    try:
        from vllm_overlay.cli.compare.run import compare
        from vllm_overlay.cli.compare.sides import stock_words
        from vllm_overlay.cli.serving.server import ServerError

        secrets: list[Secrets] = []
        try:
            secrets += map(Secrets.of, (args.engine_flags, stock_words(args)))
            compare(args, build["version"])
        except (ValueError, OSError, ServerError) as error:
            print(f"compare: error: {redacted(str(error), secrets)}", file=sys.stderr)
            return FAILED
    except KeyboardInterrupt:
        print(f"compare: stopped by {stopped_by.name}. No server is left.", file=sys.stderr)
        return 128 + stopped_by
    finally:
        signal.signal(signal.SIGTERM, earlier)
    return PASSED
