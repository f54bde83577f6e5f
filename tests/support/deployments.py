"""Features on a model, and the engines that serve them under some of vLLM's settings."""

from contextlib import ExitStack
from dataclasses import dataclass

from harness import model_folder, ranks
from harness.decoding import counter, generate
from harness.engine import DEFAULT_ARGUMENTS, TIMEOUT_S, Engine, child_environment
from harness.processes import new_log
from harness.server import as_flags
from vllm_overlay.cli.serving.processes import ProcessGroup

SIZES = {"max_model_len": 3072, "max_num_batched_tokens": 1536, "kv_cache_memory_bytes": 2**29}
ROWS = 12
_COMMON = SIZES | {
    "max_num_seqs": ROWS,
    "disable_log_stats": False,
    "worker_extension_cls": "support.rank_extension.RankExtension",
    "enable_sleep_mode": True,
    "sleep_preserve_parameter_names": ["draft.*"],
}
_OFFLOADED_BYTES = 2**29


@dataclass(frozen=True)
class Features:
    arguments: dict
    limit: float  # The mean logprob gap from a dense cache that rounding explains.

    def has(self, word):
        return word in str(self.arguments).lower()


_DOTCACHE = {"kv_cache_dtype": "dotcache_k4v4"}
_FISH = {"attention_backend": "FISH_KVCACHE"}
_FP8 = {"kv_cache_dtype": "fp8"}
# Drafts are accepted at random, so that steps of every length occur with untrained weights.
_DRAFTS = {"method": "mtp", "num_speculative_tokens": 3}
_DRAFTS |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
_RECOVERSSM = {"use_replayssm": True, "speculative_config": _DRAFTS}

DOTCACHE = Features(_DOTCACHE, 0.035)
FISH = Features(_FISH | _FP8, 0.02)
# Fish serves the layers that stay exact. Each pipeline rank has one of either kind.
FISH_DOTCACHE = Features(_FISH | _DOTCACHE | {"kv_cache_dtype_skip_layers": ["1", "2"]}, 0.03)
SSM_DOTCACHE = Features(_RECOVERSSM | _DOTCACHE, 0.015)
SSM_FISH = Features(_RECOVERSSM | _FISH | _FP8, 0.015)


def is_hybrid(model):
    return model != "llama"


def folder_of(parent, model, **changes):
    """More KV heads give a hybrid shorter blocks, so that short prompts reach their ends."""
    return model_folder(parent, model, num_key_value_heads=8, **changes)


def common_arguments(features):
    return _COMMON | features.arguments


@dataclass(frozen=True)
class Case:
    model: str
    features: Features
    compiled: bool = False  # A second engine starts from the first one's compile cache.
    connected: bool = False  # Offload to the host, and to files that a second engine reads.
    offloaded: bool = False  # Offload to the host alone.
    tensor: int = 1
    pipeline: int = 1


class Deployment(ExitStack):
    """A case's engines. Their caches are so small that a full batch is preempted."""

    def __init__(self, name, case, model, reference, folder):
        super().__init__()
        self.name, self.case, self._reference, self._calibration = name, case, reference, None
        arguments = common_arguments(case.features)
        if is_hybrid(case.model):
            arguments["num_gpu_blocks_override"] = 40
        else:
            arguments |= {"block_size": 64, "num_gpu_blocks_override": 65}
        # Mixed steps run both in graphs and, when they are wider, outside them.
        arguments["compilation_config"] = {"prefill_cudagraph_capture_token_sizes": [64, 256, 1024]}
        if case.tensor * case.pipeline > 1:
            arguments |= ranks.arguments(tensor=case.tensor, pipeline=case.pipeline)
        if case.compiled:
            variables = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0", "VLLM_CACHE_ROOT": str(folder)}
            arguments["environment"] = variables
        if case.offloaded:
            arguments["kv_offloading_size"] = _OFFLOADED_BYTES / 2**30
        if case.connected:
            arguments["kv_transfer_config"] = _connector(folder / "blocks")
            # Or else vLLM offers the connector no recurrent state that decoding has written.
            arguments["prefix_cache_retention_interval"] = None
        if case.connected and case.features.has("dotcache"):
            file = folder / "model.dotcache"
            self._calibrate(model, file)
            arguments["additional_config"] = {"dotcache": {"calibration": str(file)}}
        waits = self._calibration is not None
        self.first = self.enter_context(Engine(model, lazy=waits, **arguments))
        if case.compiled or case.connected:
            self.second = self.enter_context(Engine(model, lazy=True, **arguments))

    def start(self):
        """Returns when the first engine is up. The second has then begun to start."""
        if (command := self._calibration) is not None:
            assert command.root.wait(TIMEOUT_S) == 0, command.end_of_log()
        if self.case.connected and not self.case.compiled:
            self.second.submit(block_size)
        self.block_size = self.first.call(block_size)
        if self.case.compiled:
            self.second.submit(block_size)

    def decode(self, what, prompts, tokens, engine=None):
        """Answers that the reference has passed."""
        engine = engine or self.first
        return checked(
            f"{self.name}, {what}", engine, self._reference, self.case.features, prompts, tokens
        )

    def _calibrate(self, model, file):
        drafts = {
            k: v for k, v in self.case.features.arguments.items() if k == "speculative_config"
        }
        command = [
            "-m",
            "vllm_overlay.cli",
            "dotcache",
            "calibrate",
            str(model),
            "--out",
            str(file),
        ]
        command += as_flags(DEFAULT_ARGUMENTS | SIZES | drafts)
        self._calibration = ProcessGroup(new_log("calibrate"), command, child_environment())
        self.callback(self._calibration.close)


def _connector(folder):
    options = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": _OFFLOADED_BYTES}
    options["secondary_tiers"] = [{"type": "fs", "root_dir": str(folder)}]
    options["offload_prompt_only"] = False
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": options,
    }


def block_size(llm):
    return llm.llm_engine.vllm_config.cache_config.block_size


def rpc(llm, method, *arguments):
    return llm.collective_rpc(method, args=arguments)


def _signs_of_use(llm, features):
    """Numbers that grow when the features decode."""
    signs = rpc(llm, "fish_hits") if features.has("fish") else []
    names = {
        "fish": ["vllm:fish_kvcache_hits"],
        "replayssm": ["vllm:recoverssm_commits", "vllm:spec_decode_num_accepted_tokens"],
    }
    return signs + [counter(llm, n) for word in names if features.has(word) for n in names[word]]


def checked(what, engine, reference, features, prompts, tokens):
    """Decode, and hold both that the answers are right and that every rank used the features."""
    before = engine.call(_signs_of_use, features)
    answers = engine.call(generate, prompts, tokens)
    reference.check(what, prompts, answers, features.limit)
    after = engine.call(_signs_of_use, features)
    assert all(now > then for then, now in zip(before, after, strict=True)), (before, after)
    backends = {"fish": "FISH_KVCACHE", "dotcache": "DOTCACHE", "replayssm": "RECOVERSSM"}
    for names in engine.call(rpc, "backends"):
        assert all(name in str(names) for word, name in backends.items() if features.has(word))
    return answers
