"""`vllm-graft compare`. These are its own options; the others are vLLM's."""

import argparse
import signal
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from vllm_overlay.cli.compare.limits import slo
from vllm_overlay.cli.counts import count, real
from vllm_overlay.cli.secrets import Secrets, redacted
from vllm_overlay.cli.status import FAILED, LIMIT_MISSED, PASSED

HELP = "measure your model with and without Graft's flags"
_EPILOG = """Other flags are those of `vllm serve`, and the dataset options of `vllm bench serve`,
such as --dataset-name sharegpt --dataset-path FILE. Stock gets them without those that turn on a
feature. If none does, and there are no --our-flags, ours gets every lossless feature that fits."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev, parser.epilog = False, _EPILOG
    parser.set_defaults(engine_flags=[])
    some: dict[str, Any] = {"type": count(1), "metavar": "N"}
    flags: dict[str, Any] = {"default": "", "metavar": "'FLAGS'"}
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--our-flags", **flags, help="for our server alone; stock then has your line as it is")
    add("--stock-flags", **flags, help="for stock alone, such as its tuning")
    add("--only", choices=["speed", "quality"], help="leave the other part out")
    add("--out", type=Path, metavar="DIR", help="for the JSON, the chart and the logs")
    add("--text", type=Path, metavar="FILE", help="UTF-8, for quality and the built-in traffic")
    add = parser.add_argument_group("speed").add_argument
    add("--traffic", choices=["requests", "conversations"], help="built in; default: requests")
    add("--max-concurrency", **some, help="the clients, each always busy; default: 32")
    add("--request-rate", type=real(0.001), metavar="X", help="a second, in place of clients")
    add("--goodput", type=slo, nargs="+", metavar="KEY:MS", help="SLOs on ttft, tpot and e2el")
    add("--num-prompts", **some, help="a run's length; default: 16 a client, or a minute's")
    add("--num-runs", **some, default=3, help="on each server; default: 3")
    add("--temperature", type=real(0), metavar="X", default=0, help="default: 0")
    add("--input-len", **some, help="mean tokens of a prompt or an opening; default: 1024")
    add("--output-len", **some, help="mean tokens of an answer; default: 256")
    add("--shared-len", type=count(0), metavar="N", help="tokens that all prompts start with")
    add("--conversations", **some, help="open at once; default: three for each client, or 96")
    add("--turns", **some, help="of a conversation; default: 8")
    add("--question-len", **some, help="mean tokens that a turn adds; default: 100")
    add("--backend", choices=["openai", "openai-chat"], help="for a dataset; images need chat")
    add = parser.add_argument_group("quality").add_argument
    add("--positions", **some, default=256, help="of the text to score; default: 256")
    add("--context", type=count(16), metavar="N", help="the longest; default: up to 32K")
    add = parser.add_argument_group(f"limits (if one is missed, exit {LIMIT_MISSED})").add_argument
    add("--min-speedup", type=real(0), metavar="X", help="ours/stock, in goodput or else tokens")
    add("--min-attainment", type=real(0, 1), metavar="X", help="our share of good requests")
    add("--max-kl", type=real(0), metavar="X", help="our KL from stock, in nats")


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
        from vllm_overlay.cli.compare.sides import own_words
        from vllm_overlay.cli.serving.server import ServerError

        secrets: list[Secrets] = []
        try:
            secrets += map(Secrets.of, (args.engine_flags, *own_words(args)))
            return PASSED if compare(args, build["version"]) else LIMIT_MISSED
        except (ValueError, OSError, ServerError) as error:
            print(f"compare: error: {redacted(str(error), secrets)}", file=sys.stderr)
            return FAILED
    except KeyboardInterrupt:
        print(f"compare: stopped by {stopped_by.name}. No server is left.", file=sys.stderr)
        return 128 + stopped_by
    finally:
        signal.signal(signal.SIGTERM, earlier)
