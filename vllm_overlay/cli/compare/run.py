"""Runs the two servers in turn, and keeps each figure as soon as it is known."""

import argparse
import json
import os
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_overlay.cli.compare import report, workload
from vllm_overlay.cli.compare.progress import ProgressLine, note
from vllm_overlay.cli.compare.quality import Reference, positions_in
from vllm_overlay.cli.compare.sides import Side, sides
from vllm_overlay.cli.compare.text import Text, load_tokenizer, read_text
from vllm_overlay.cli.flags import Flags, dataset_parser
from vllm_overlay.common.serving.measuring import measure, warm_up
from vllm_overlay.common.serving.server import Server, ServerError
from vllm_overlay.common.serving.steady import NeverSteadyError
from vllm_overlay.common.serving.traffic import Traffic

_CONTEXT = 8192


def compare(args: argparse.Namespace, version: str) -> None:
    """All that can be checked without a server is checked first."""
    out = args.out or Path(time.strftime("compare-%Y%m%d-%H%M%S"))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"{out} is not an empty folder. Choose another --out.")
    content, given = read_text(args.text), Flags.read(args.engine_flags)
    dataset = given.only(vars(dataset_parser().parse_args([])).__contains__)
    workload.check_options(args, dataset)
    given = given.without(dataset.without(workload.SHARED_OPTIONS).groups)
    tokenizer = load_tokenizer(args.model, given.for_server())
    text = Text.of(args.text, content, tokenizer)
    traffic = (
        None if args.only == "quality" else workload.traffic_of(args, dataset, tokenizer, text)
    )
    both = sides(args, given, os.environ)

    out.mkdir(parents=True, exist_ok=True)
    servers = {name: {"flags": side.flags.shown()} for name, side in both.items()}
    for name, server in servers.items():
        print(f"{name + ':':6} vllm serve {shlex.quote(args.model)} {server['flags']}", flush=True)
    results = {"model": args.model, "version": version, "complete": False, "servers": servers}
    run = _Run(args, out, text, traffic, results)
    run.save()
    try:
        for name, side in both.items():
            run.take_turn(name, side)
        results["complete"] = True
        run.save()
        (out / "chart.svg").write_text(report.chart(results), encoding="utf-8")
    finally:
        if "cache_tokens" in servers["stock"]:
            print(f"\n{report.table(results)}", flush=True)
        note(f"Wrote {', '.join(sorted(path.name for path in out.iterdir()))} in {out}.")


@dataclass
class _Run:
    args: argparse.Namespace
    out: Path
    text: Text
    traffic: Traffic | None
    results: dict[str, Any]
    reference: Reference | None = None

    def take_turn(self, name: str, side: Side) -> None:
        figures, log = self.results["servers"][name], self.out / f"{name}.log"
        try:
            with ProgressLine(name) as progress, side.start(self.args.model, log) as server:
                server.wait_until_ready(progress)
                figures["longest_request"] = longest = server.model()["max_model_len"]
                figures["cache_tokens"] = server.cache_tokens()
                context = self._context(longest)
                if self.traffic:
                    self.traffic = workload.fitted(self.traffic, longest)
                    self.results["traffic"] = self.traffic.name
                    warm_up(server, self.traffic.clients, progress)
                    figures |= measure(server, self.traffic, progress=progress)
                    self.save()
                if self.args.only != "speed":
                    figures |= self._reference(server, context, progress).figures(server, progress)
                progress("stopping")
        except ServerError as error:
            raise ServerError(f"{name}: {error}") from None
        except NeverSteadyError:
            raise ValueError(
                f"{name}: the run ended before its load was steady. Raise --num-prompts, or lower "
                "--max-concurrency."
            ) from None
        finally:
            self.save()

    def save(self) -> None:
        draft = self.out / ".results.json"
        draft.write_text(json.dumps(self.results, indent=1) + "\n")
        draft.replace(self.out / "results.json")

    def _context(self, longest: int) -> int:
        if (self.args.context or 0) > longest:
            raise ValueError(
                f"--context is over the server's {longest:,} tokens. Lower it, or raise "
                "--max-model-len."
            )
        return self.args.context or min(_CONTEXT, longest)

    def _reference(self, server: Server, context: int, progress: ProgressLine) -> Reference:
        if self.reference is None:
            positions = positions_in(
                self.text.tokens, self.text.start, context, self.args.positions
            )
            self.reference = Reference.of(server, positions, progress)
            self.results["quality"] = {"text": self.text.name, **self.reference.describe()}
        return self.reference
