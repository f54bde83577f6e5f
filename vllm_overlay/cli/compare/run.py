"""Runs the two servers in turn, and keeps each figure as soon as it is known."""

import argparse
import json
import os
import shlex
import statistics
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vllm_overlay.cli.compare import limits, report, workload
from vllm_overlay.cli.compare.quality import StockAnswers, StockRecall, positions_in
from vllm_overlay.cli.compare.sides import ServerSpec, sides
from vllm_overlay.cli.compare.text import Text, load_tokenizer, read_text
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.parser import dataset_parser
from vllm_overlay.cli.serving.measuring import measure, warm_up
from vllm_overlay.cli.serving.server import LocalServer, ServerError
from vllm_overlay.cli.serving.steady import NeverSteadyError
from vllm_overlay.cli.serving.traffic import Traffic
from vllm_overlay.cli.status import note

_CONTEXT = 32768


def compare(args: argparse.Namespace, version: str) -> bool:
    """Whether ours meets the limits. All that can be checked without a server is checked first."""
    limits.check_limits(args)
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
    results: dict[str, Any]
    results = {"model": args.model, "version": version, "complete": False, "servers": servers}
    run = _Run(args, out, text, traffic, results)
    run.save()
    try:
        for name, side in both.items():
            run.measure_side(name, side)
        judgements = [*limits.judge(args, servers)]
        results |= {"complete": True, "limits": [*map(asdict, judgements)]}
        run.save()
        (out / "chart.svg").write_text(report.chart(results), encoding="utf-8")
    finally:
        if "cache_tokens" in servers["stock"]:
            print(f"\n{report.table(results)}", flush=True)
        note(f"Wrote {', '.join(sorted(path.name for path in out.iterdir()))} in {out}.")
    return all(each.passed for each in judgements)


@dataclass
class _Run:
    args: argparse.Namespace
    out: Path
    text: Text
    traffic: Traffic | None
    results: dict[str, Any]
    reference: StockAnswers | None = None
    recall: StockRecall | None = None

    def measure_side(self, name: str, side: ServerSpec) -> None:
        figures, log = self.results["servers"][name], self.out / f"{name}.log"
        try:
            with side.start(self.args.model, log) as server:
                server.label = name
                figures["longest_request"] = max_model_len = server.model()["max_model_len"]
                figures["cache_tokens"] = server.cache_tokens()
                context = self._context(max_model_len)
                if self.traffic:
                    self.traffic = workload.fitted(self.traffic, max_model_len)
                    self.results["traffic"] = self.traffic.name
                    warm_up(server, self.traffic.clients)
                    self._measure_speed(server, self.traffic, figures)
                if self.args.only != "speed":
                    figures |= self._reference(server, context).figures(server)
                    figures |= self.recall.figures(server) if self.recall else {}
        except ServerError as error:
            raise ServerError(f"{name}: {error}") from None
        except NeverSteadyError:
            raise ValueError(
                f"{name}: the run ended before its load was steady. Raise --num-prompts, or lower "
                "--max-concurrency or --request-rate."
            ) from None
        finally:
            self.save()

    def _measure_speed(
        self, server: LocalServer, traffic: Traffic, figures: dict[str, Any]
    ) -> None:
        """Keeps each run, and the median of each figure. Both servers get the same seeds."""
        slos = self.results["slos"] = dict(self.args.goodput or ())
        runs = figures["runs"] = []
        for seed in range(self.args.num_runs):
            runs.append(measure(server, traffic, seed, slos=slos))
            for key in runs[-1]:
                figures[key] = statistics.median(run[key] for run in runs if key in run)
            self.save()

    def save(self) -> None:
        draft = self.out / ".results.json"
        draft.write_text(json.dumps(self.results, indent=1) + "\n")
        draft.replace(self.out / "results.json")

    def _context(self, max_model_len: int) -> int:
        if (self.args.context or 0) > max_model_len:
            raise ValueError(
                f"--context is over the server's {max_model_len:,} tokens. Lower it, or raise "
                "--max-model-len."
            )
        return self.args.context or min(_CONTEXT, max_model_len)

    def _reference(self, server: LocalServer, context: int) -> StockAnswers:
        if self.reference is None:
            positions = positions_in(
                self.text.tokens, self.text.start, context, self.args.positions
            )
            self.reference = StockAnswers.of(server, positions)
            self.results["quality"] = {"text": self.text.name, **self.reference.describe()}
            if text := self.text.recall(context):
                self.recall = StockRecall.of(server, text, self.args.positions)
                self.results["recall"] = self.recall.describe()
        return self.reference
