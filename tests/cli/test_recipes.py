"""The commands take the flags of upstream's own recipes, and `plan` each family on each card."""

import re

import pytest
from vllm import EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from harness import MODELS
from harness.real_configs import FAMILIES
from support import recipes
from vllm_overlay.cli import main as cli
from vllm_overlay.cli.compare.sides import sides
from vllm_overlay.cli.dotcache import _engine_flags
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.plan import cards, report
from vllm_overlay.cli.plan.process import make_plans
from vllm_overlay.cli.plan.results import PlanError, Query
from vllm_overlay.cli.status import UsageError

BARE_ASSERTION = r"`.*` fails in /"


@pytest.fixture(scope="module")
def flags():
    """Those that `vllm serve` takes, and those that are for forks or other releases."""
    parser, taken, refused = make_arg_parser(FlexibleArgumentParser()), [], []
    parser.error = lambda message: pytest.fail(message)  # Its usage text takes seconds.
    for words in map(list, recipes.flags()):
        try:
            parser.parse_args(words)
            taken.append(words)
        except pytest.fail.Exception:
            refused.append(words)
    assert len(taken) > 700 > 20 > len(refused)
    return taken, refused


def parsed(command, words):
    args = cli._parse([*command.split(), *words])
    assert args.engine_flags == words
    return args


def test_compare_takes_each_flag(flags):
    model = MODELS / "qwen3_5"  # It is planned, to learn whether stock takes --use-replayssm.
    for words in flags[0]:
        args = parsed(f"compare {model} --our-flags=--kv-cache-dtype=dotcache_k4v4", words)
        stock, ours = sides(args, Flags.read(words), {}).values()
        assert ours.flags.changed_from(stock.flags).groups.keys() == {"kv_cache_dtype"}, words
        assert ours.flags.for_server().kv_cache_dtype == "dotcache_k4v4"


def test_calibrate_takes_each_flag(flags):
    for words in flags[0]:
        args = parsed("dotcache calibrate MODEL --out FILE", words)
        engine = EngineArgs.from_cli_args(_engine_flags(args.engine_flags).for_server())
        assert engine.kv_cache_dtype == "dotcache_k4v4" and engine.enforce_eager, words
        assert engine.data_parallel_size == 1 and not engine.reasoning_parser, words


def test_what_vllm_refuses_is_refused(flags):
    for words in flags[1]:
        with pytest.raises(UsageError, match=words[0]):
            Flags.read(words).for_server()


@pytest.mark.slow
def test_plan_takes_each_flag(flags, monkeypatch):
    """A flag may not suit a small dense model. Then the reason is vLLM's, and not the dry run's."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Some flags name other models.
    lines = [*{Flags.read(words).groups.popitem()[0]: words for words in flags[0]}.values()]
    queries = [
        Query(str(MODELS / "qwen3"), parsed("plan MODEL", words).engine_flags, offers=False)
        for words in lines
    ]
    refused = {}
    for words, plan in zip(lines, make_plans(queries, cards.find("H100")), strict=True):
        if reason := str(plan) if isinstance(plan, PlanError) else plan.chosen.refusal:
            refused[words[0]] = reason
    print(*(f"{flag}: {reason}" for flag, reason in refused.items()), sep="\n")
    own = f"cannot be planned|would say|tokenizer|chat template|{BARE_ASSERTION}"
    assert {flag for flag, reason in refused.items() if re.search(own, reason)} == set()
    assert len(refused) < len(lines) / 5


@pytest.mark.slow
@pytest.mark.parametrize("card", cards.CARDS)
def test_each_family_on_each_card(tmp_path, card):
    """A card may be too small or too old. The answer is then a reason, never a bare assertion."""
    queries = [
        Query(str(family.save(tmp_path / str(n))), ["-tp", str(family.gpus), "--max-model-len=2k"])
        for n, family in enumerate(FAMILIES.values())
    ]
    faults = {}
    for name, plan in zip(FAMILIES, make_plans(queries, cards.find(card)), strict=True):
        if isinstance(plan, PlanError):
            print(name, text := str(plan))
        else:
            text = " ".join([*report.as_text(plan).split(), plan.chosen.refusal or ""])
            assert all(offer.outcome.capacity for offer in plan.offers), name
        if fault := re.search(f".*(cannot be planned|{BARE_ASSERTION}).{{0,200}}", text):
            faults[name] = fault[0][-400:]
    assert faults == {}
