"""One of our features in an engine, and the official wheel as the judge of its answers."""

import math
import shutil
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial

from harness.decoding import Answer, _plain, counter, distance
from harness.engine import Engine
from support import dotcache_models, pair_models
from support import weight_updates as updates
from support.dotcache_models import ON_GPU
from support.sites import stock_site

TOKENS = 24 if ON_GPU else 4


@dataclass(frozen=True)
class Feature:
    arguments: dict
    metric: str  # It shows that the feature is at work.
    limit: float  # The mean logprob gap from stock's bf16 cache that rounding explains.
    hybrid: bool = False
    updated: bool = False  # Everything is first asked of other weights and scales.


_DRAFTS = {"method": "mtp", "num_speculative_tokens": 3 if ON_GPU else 1}
FEATURES = {
    "RecoverSSM": Feature(
        {"use_replayssm": True, "speculative_config": _DRAFTS},
        *("vllm:recoverssm_commits", 0.02),
        hybrid=True,
    ),
    "Fish": Feature({"attention_backend": "FISH_KVCACHE"}, "vllm:fish_kvcache_hits", 0.02),
    "Scale refresh": Feature(
        {"kv_cache_dtype": "fp8", "attention_backend": "TRITON_ATTN"},
        *("vllm:scale_refreshes", 0.04),
        updated=True,
    ),
    "DotCache": Feature({"kv_cache_dtype": "dotcache_k4v4"}, "vllm:dotcache_pool_bytes", 0.06),
}
_COMMON = {"kv_cache_dtype": "auto", "skip_tokenizer_init": False, "disable_log_stats": False}
_COMMON |= {"worker_extension_cls": "support.rank_extension.RankExtension", "max_num_seqs": 4}
_COMMON["max_logprobs"] = pair_models.VOCABULARY
if ON_GPU:
    _COMMON["compilation_config"] = {"prefill_cudagraph_capture_token_sizes": [128, 512]}


@dataclass(frozen=True)
class Settings:
    """Of vLLM. Pairs with the same settings share an engine."""

    name: str
    arguments: dict = field(default_factory=dict, hash=False)
    for_images: bool = False
    kind: type = Engine


LORA = Settings(
    "lora", {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["down_proj"]}
)


class Judge:
    """An engine that several threads share."""

    def __init__(self, engine):
        self._engine, self._turn = engine, threading.Lock()

    def call(self, *arguments, **keywords):
        with self._turn:
            return self._engine.call(*arguments, **keywords)


class Bench(ExitStack):
    """Models and judges, each made once."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self._stock = folder, stock_site(folder)
        self.adapter = pair_models.write_adapter(folder / "adapter")
        self._turn = threading.RLock()
        self.for_text = self._once(partial(pair_models.for_text, folder))
        self.for_images = self._once(partial(pair_models.for_images, folder))
        self.stock = self._once(self._start_stock)

    def model(self, hybrid, settings):
        return self.for_images(hybrid)[0] if settings.for_images else self.for_text(hybrid, 0)

    def start(self, hybrid, settings, **arguments):
        path, arguments = self.model(hybrid, settings).path, settings.arguments | arguments
        return dotcache_models.start(path, self.folder, settings.kind, **_COMMON | arguments)

    def _once(self, make):
        made = cache(make)

        def get(*arguments):
            with self._turn:
                return made(*arguments)

        return get

    def _start_stock(self, hybrid, settings):
        plain = {"site": self._stock, "enforce_eager": True, "attention_backend": "TRITON_ATTN"}
        plain["enable_prefix_caching"] = False
        if not ON_GPU:
            plain["worker_cls"] = "support.cpu_worker.InterpretedWorker"
        return Judge(self.enter_context(self.start(hybrid, settings, **plain)))


@dataclass
class Pair:
    bench: Bench
    feature: Feature
    engine: Engine
    judge: Judge

    def run(self, function, *arguments, **keywords):
        """In our engine, which must use its feature for it."""
        engine = self.engine
        before = engine.call(counter, self.feature.metric)
        if self.feature.updated:
            engine.call(_write_other_weights)
            engine.call(function, *arguments, **keywords)
            engine.call(_write_back)
        result = engine.call(function, *arguments, **keywords)
        engine.call(ask, [[2, 3]], 1)  # A count rides on a later step.
        after = engine.call(counter, self.feature.metric)
        assert after > before or (after > 0 and self.feature.metric.endswith("bytes"))
        return result

    def gap(self, prompts, answers, **keywords):
        return distance(self.judge.call(score, prompts, answers, **keywords), answers).mean

    def check(self, prompts, answers, **keywords):
        print(f"{self.feature.metric}: gap {(gap := self.gap(prompts, answers, **keywords)):.4f}")
        assert gap < self.feature.limit

    def check_apart(self, prompts, answers, **keywords):
        """The control: the judge would notice this difference."""
        assert self.gap(prompts, answers, **keywords) > 1.5 * self.feature.limit


def _write_other_weights(llm):
    updates.rpc(llm, "keep_tensors")
    updates.rpc(llm, "write_weights", seed=1, scale=1 / 8)
    updates.rpc(llm, "refresh_host_scales")


def _write_back(llm):
    (captures,) = updates.rpc(llm, "captures")
    updates.behind_the_engine(llm, "write_kept_tensors")
    updates.behind_the_engine(llm, "replace_scale_tensors")
    updates.rpc(llm, "refresh_host_scales")
    ask(llm, [[2, 3]], 1)
    assert updates.rpc(llm, "captures") == [captures + ON_GPU]


def adapter_request(path):
    from vllm.lora.request import LoRARequest

    return LoRARequest("adapter", 1, path) if isinstance(path, str) else path


def load_pinned_adapter(llm, path, copy):
    """As a trainer's, it then has no file."""
    shutil.copytree(path, copy)
    assert llm.llm_engine.add_lora(adapter_request(copy)) and llm.llm_engine.pin_lora(1)
    shutil.rmtree(copy)


def _generate(llm, prompts, options, picture=None, adapters=None):
    from vllm import SamplingParams

    media = {"multi_modal_data": {"image": picture}} if picture else {}
    return llm.generate(
        [{"prompt_token_ids": prompt} | media for prompt in prompts],
        SamplingParams(**options),
        lora_request=adapters and [*map(adapter_request, adapters)],
        use_tqdm=False,
    )


def ask(llm, prompts, tokens=TOKENS, picture=None, adapters=None, **options):
    """An answer for each choice of each prompt."""
    options = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 8} | options
    return [
        Answer(list(choice.token_ids), _plain(choice.logprobs), request.num_cached_tokens or 0)
        for request in _generate(llm, prompts, options, picture, adapters)
        for choice in request.outputs
    ]


def score(llm, prompts, answers, among=None, tokens=1, **keywords):
    """The same answers with a prefill's logprobs. A grammar shares all `among` its tokens."""
    whole = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
    options = {"max_tokens": tokens, "ignore_eos": True, "prompt_logprobs": pair_models.VOCABULARY}
    scored = []
    for answer, request in zip(answers, _generate(llm, whole, options, **keywords), strict=True):
        tops = _plain(request.prompt_logprobs[-len(answer.tokens) :])
        scored.append(
            Answer(answer.tokens, [_given(top, among) for top in tops] if among else tops)
        )
    return scored


def _given(logprobs, tokens):
    total = math.log(sum(math.exp(logprobs[token]) for token in tokens))
    return {token: logprobs[token] - total for token in tokens}
