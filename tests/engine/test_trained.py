"""A trained checkpoint through `vllm serve`, with Fish and with DotCache, against stock's wheel.

Each server's answers are scored by stock's prefill. A feature's gap is held to that of the stock
server with the nearest cache type, so no limit depends on the model's own rounding.
"""

import sys
from contextlib import ExitStack

import pytest
from huggingface_hub import snapshot_download

from harness.decoding import distance, rescore
from harness.engine import Engine
from harness.server import Server
from support.sites import stock_site
from vllm_overlay.cli.compare.text import read_text

pytestmark = pytest.mark.gpu

COMMON = {"load_format": "auto", "skip_tokenizer_init": False, "kv_cache_memory_bytes": 2**29}
COMMON |= {"max_num_batched_tokens": 512}
FISH, FP8 = {"attention_backend": "FISH_KVCACHE"}, {"kv_cache_dtype": "fp8"}
STOCK = {"stock": {}, "stock, FP8": FP8}
# Arguments, the stock server to match, and how many times its gap is allowed.
OURS = {
    "Fish": (FISH, "stock", 1.25),
    "Fish, FP8": (FISH | FP8, "stock, FP8", 1.25),
    "k8v4": ({"kv_cache_dtype": "dotcache_k8v4"}, "stock, FP8", 1.25),
    "k4v4": ({"kv_cache_dtype": "dotcache_k4v4"}, "stock, FP8", 1.25),
}
FACTS = {"What is the capital of France?": "Paris", "What is the capital of Japan?": "Tokyo"}
TOPICS = ("the ferry", "the two boats", "the island", "the tide", "the summer", "the timetable")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    with ExitStack() as stack:
        started = {
            name: stack.enter_context(Server(model, **COMMON | arguments))
            for name, (arguments, *_) in OURS.items()
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [stock_site(tmp_path_factory.mktemp("sites")), *sys.path])
            for name, arguments in STOCK.items():
                started[name] = stack.enter_context(Server(model, **COMMON | arguments))
            started["scorer"] = stack.enter_context(Engine(model, enforce_eager=True, **COMMON))
        yield started


@pytest.fixture(scope="module")
def prompts(servers):
    """Questions on one document, which they share, in several chunks."""
    questions = [f"{verb} {topic}." for verb in ("Describe", "Write about") for topic in TOPICS]
    chats = [[{"role": "user", "content": f"{read_text(None)[:4000]}\n\n{q}"}] for q in questions]
    return [servers["stock"].post("/tokenize", {"messages": chat})["tokens"] for chat in chats]


def gap(servers, name, prompts, scored_after=None):
    options = {"max_tokens": 96, "temperature": 0, "ignore_eos": True, "logprobs": 5}
    answers = servers[name].complete({"prompt": prompts, **options})
    return distance(servers["scorer"].call(rescore, scored_after or prompts, answers), answers).mean


@pytest.mark.parametrize("name", OURS)
def test_answers_are_as_near_to_stocks_as_its_own(servers, prompts, name):
    _, stock, factor = OURS[name]
    ours, theirs = gap(servers, name, prompts), gap(servers, stock, prompts)
    without_the_document = gap(servers, name, prompts, [prompt[-12:] for prompt in prompts])
    print(f"{name}: {ours:.4f}; {stock}: {theirs:.4f}; no document: {without_the_document:.4f}")
    assert ours < factor * theirs < without_the_document
    assert "graft" in servers[name].get("/version")
    assert "graft" not in servers[stock].get("/version")


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("question", FACTS)
def test_it_knows_what_stock_knows(servers, name, question):
    request = {"messages": [{"role": "user", "content": question}], "temperature": 0}
    for server in (servers["stock"], servers[name]):
        (choice,) = server.post("/v1/chat/completions", request | {"max_tokens": 8})["choices"]
        assert FACTS[question] in choice["message"]["content"]
