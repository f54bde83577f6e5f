"""The engine accepts the line that `plan` prints, and its cache has the size that `plan` gave."""

import shlex
import time
from contextlib import ExitStack, closing

import pytest

from harness import MODELS, VOCAB_SIZE_FOR_DEFAULT_CACHE, model_folder, ranks
from harness.server import as_flags
from support import sizing
from support.sizing import MTP, ON_GPU, SizedEngine, line_of

pytestmark = pytest.mark.slow

NAMES = sorted(folder.name for folder in MODELS.iterdir())
DOTCACHE = "--kv-cache-dtype dotcache_k4v4"
FISH = "--attention-backend FISH_KVCACHE"
# On an H100 or H200, `plan` adds Fish to an FP8 cache, and RecoverSSM to speculation.
FLAGS = dict.fromkeys(NAMES, "") | {
    "gemma3": DOTCACHE,
    "granite_h": "--no-use-replayssm",
    "gemma4": "--attention-backend TRITON_ATTN",
    "llama": "--kv-cache-dtype fp8",
    "qwen3_deep": DOTCACHE,
    "qwen3_5": f"{MTP} {DOTCACHE}",
    "gpt_oss": FISH,
    "qwen3_4b": FISH,
    "qwen3_5_4b": f"{MTP} {FISH}",
    "qwen4_exp": MTP,
}
_GIVEN = f"--kv-cache-memory-bytes {2**29} --max-model-len 2048 --max-num-seqs 8"
_GIVEN += " --max-num-batched-tokens 2048 --enforce-eager"
# The CPU has defaults of its own, and no pinned memory.
_ON_CPU = "--no-async-scheduling --mamba-ssm-cache-dtype float32 --block-size 16"
_GIVEN += " --gpu-memory-utilization 0.02" if ON_GPU else f" {_ON_CPU}"
_UNPINNED = {} if ON_GPU else {"qwen4_exp": "--engram-config.cpu_offload false"}
GIVEN = [(name, f"{FLAGS[name]} {_GIVEN} {_UNPINNED.get(name, '')}") for name in NAMES]
# A hybrid's warm-up takes a state for each request, and all engines warm up together.
_HYBRID = ("qwen3_5", "qwen3_next", "qwen4_exp", "nemotron_h", "granite_h", "falcon_h1")
_DEFAULT = {
    name: f"{FLAGS[name]} --max-model-len 8192" + " --max-num-seqs 128" * name.startswith(_HYBRID)
    for name in NAMES
}
_DEFAULT["granite_h"] += " --max-num-seqs 1024"  # Stock's Mamba2 prefill holds states for each.
# One deep model has all of vLLM's graphs, which take most of the time.
for _name in ("qwen3_4b", "qwen3_5_4b", "qwen3_deep"):
    _DEFAULT[_name] += " --cudagraph-capture-sizes 8 128 4096"
DEFAULT = [*_DEFAULT.items()]


def with_marks(case):
    """The CPU's MLA has only blocks of 16 tokens, and a hybrid needs larger ones."""
    name, _ = case
    return pytest.param(case, id=name, marks=pytest.mark.gpu if name == "kimi_linear" else ())


def selected(request, cases):
    chosen = (item.callspec.params for item in request.session.items if hasattr(item, "callspec"))
    return [params["case"] for params in chosen if params.get("case") in cases]


@pytest.fixture(scope="module")
def forks():
    with sizing.fork_server() as context:
        yield context


@pytest.fixture(scope="module")
def given_plans(request):
    return sizing.plans_of(selected(request, GIVEN))


def assert_the_same_size(forks, plan):
    with closing(SizedEngine(forks, line_of(plan))) as engine:
        engine.answer()
        real = engine.go().answer()
    planned = plan.chosen.outcome.capacity
    print(plan.chosen.added, planned, real)
    assert not planned.is_estimate
    assert (planned.tokens, planned.blocks) == (real["tokens"], real["blocks"])


@pytest.mark.parametrize("case", [*map(with_marks, GIVEN)])
def test_with_a_given_cache_size(forks, given_plans, case):
    assert_the_same_size(forks, given_plans[case])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kind"), [("llama", "tensor"), ("gemma3", "pipeline")])
def test_on_two_ranks(forks, name, kind):
    flags = shlex.join(as_flags(ranks.arguments(**{kind: 2})))
    (plan,) = sizing.plans_of([(name, f"{FLAGS[name]} {_GIVEN} {flags}")]).values()
    assert_the_same_size(forks, plan)


def measure_together(engines):
    """Warm engines size their caches. Ending one then shows how much of the card was its own."""
    sizes = [engine.answer() for engine in [engine.go() for engine in engines]]
    free = before = sizing.free_gib()
    for engine, real in zip(engines, sizes, strict=True):
        engine.close()
        earlier = None
        while (after := sizing.free_gib()) != earlier or after <= before:  # The driver is slow.
            earlier = after
            time.sleep(0.05)
        yield real | {"free_gib": free + after - before}
        before = after


@pytest.fixture(scope="module")
def default_sizes(request, forks, tmp_path_factory):
    """Nothing else may use the GPU. More than five at once may not fit a card of 80 GB."""
    cases, parent = selected(request, DEFAULT), tmp_path_factory.mktemp("models")
    folders = {
        name: model_folder(parent, name, vocab_size=VOCAB_SIZE_FOR_DEFAULT_CACHE)
        for name in ("qwen3_5", "qwen4_exp")
    }
    made = sizing.plans_of([(folders.get(name, name), flags) for name, flags in cases])
    plans, sizes = [*zip(cases, made.values(), strict=True)], {}
    for first in range(0, len(plans), 5):
        sizes |= sizes_side_by_side(forks, dict(plans[first : first + 5]))
    return sizes


def sizes_side_by_side(forks, plans):
    with ExitStack() as stack:
        engines = {
            case: stack.enter_context(closing(SizedEngine(forks, line_of(plan), "SharingWorker")))
            for case, plan in plans.items()
        }
        for engine in engines.values():
            engine.answer()
            engine.go()
        parts = [engine.answer() for engine in engines.values()]
        sizes = zip(plans, parts, measure_together([*engines.values()]), strict=True)
        return {case: (plans[case], part | real) for case, part, real in sizes}


def error_of(plan, real):
    """The engine has had a card of `free_gib`, and the rest would have gone to its cache."""
    cache_gib = real["bytes"] / 2**30
    tokens = real["tokens"] * (cache_gib + plan.card.gib - real["free_gib"]) / cache_gib
    return plan.chosen.outcome.capacity.tokens / tokens - 1


@pytest.mark.gpu
@pytest.mark.parametrize("case", DEFAULT, ids=NAMES)
def test_with_the_default_cache_size(default_sizes, case):
    plan, real = default_sizes[case]
    print(case[0], f"{error_of(plan, real):+.2%}", plan.chosen.outcome.memory, real)
    assert plan.chosen.outcome.capacity.is_estimate
    assert abs(error_of(plan, real)) <= 0.03
