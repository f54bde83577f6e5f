"""What upstream's code calls. With RecoverSSM off, no kernel of ours is imported.

vLLM's config imports this module, so it imports vLLM's layers only when they are asked for.
"""

from copy import copy
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from vllm_overlay.recoverssm.config import SWITCH, is_on, kind_in_use, select_recoverssm

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.model_states.interface import ModelState

__all__ = ["select_recoverssm"]


def for_page_size(vllm_config: "VllmConfig") -> "VllmConfig":
    """The config by which a model sizes its page. Upstream's rings lie in it, and ours do not."""
    if not is_on(vllm_config):
        return vllm_config
    plain = copy(vllm_config)
    plain.cache_config = copy(vllm_config.cache_config)
    plain.cache_config.use_replayssm = False
    return plain


def model_state_class(stock: "type[ModelState]", vllm_config: "VllmConfig") -> "type[ModelState]":
    if not is_on(vllm_config):
        return stock
    from vllm_overlay.recoverssm.model_state import with_slots

    return with_slots(stock)


def after_pipeline_stage(runner: "GPUModelRunner", input_batch: "InputBatch") -> None:
    """Commit on a rank that does not sample, before the next step reuses the layout."""
    if commit := getattr(getattr(runner, "model_state", None), "commit_unsampled", None):
        commit(input_batch)


def note_sampled_tokens(runner: "GPUModelRunner", tokens: "torch.Tensor") -> None:
    """The commit looks for a request's end in them."""
    if note := getattr(getattr(runner, "model_state", None), "note_sampled_tokens", None):
        note(tokens)


def keep_end_states(core: "EngineCore") -> None:
    """Only vLLM's own scheduler is known to stop a request where the commit does."""
    if is_on(config := core.vllm_config) and config.scheduler_config.scheduler_cls is None:
        from vllm_overlay.recoverssm import end_states

        end_states.turn_on(core.scheduler.kv_cache_manager, core.model_executor)


def may_pad_with_drafts(vllm_config: "VllmConfig", num_computed_tokens: int) -> bool:
    """A request without a state is prefilled, and a prefill cannot take placeholders back."""
    return num_computed_tokens > 0 or not is_on(vllm_config)


def layer_class(stock: type) -> type:
    """The class to build where a model asks for this one."""
    from vllm.config import get_current_vllm_config_or_none

    if (kind := kind_in_use(get_current_vllm_config_or_none())) is None:
        return stock
    upstreams, ours = resolve_name(kind.stock_layer), resolve_name(kind.layer)
    if stock is upstreams:
        return ours
    if issubclass(stock, upstreams) and not issubclass(stock, ours):
        raise ValueError(
            f"RecoverSSM does not take {stock.__name__} layers. Leave out --use-replayssm, or try "
            f"upstream's ReplaySSM with {SWITCH}."
        )
    return stock


def ple_layer_class(vllm_config: "VllmConfig") -> type:
    """The class of Qwen4Exp's PLE layer, which is not pluggable."""
    if is_on(vllm_config):
        from vllm_overlay.recoverssm.ple.layer import RecoverSSMPLELayer

        return RecoverSSMPLELayer
    from vllm.models.qwen4_exp.nvidia.ple_layer import Qwen4ExpPLELayer

    return Qwen4ExpPLELayer
