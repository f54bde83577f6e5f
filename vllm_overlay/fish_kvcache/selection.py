"""When FISH_KVCACHE is chosen without being named, and what its switch says."""

from enum import Enum
from typing import TYPE_CHECKING

from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

logger = init_logger(f"vllm.{__name__}")

ARCHITECTURE = "FishSpeechSlowARForConditionalGeneration"
SWITCH = "VLLM_OMNI_FISH_KVCACHE_ATTN"


class Mode(Enum):
    ON = ("1", "true", "yes", "on")
    OFF = ("0", "false", "no", "off", "disable", "disabled")
    REQUIRED = ("required",)


def mode() -> Mode:
    value = envs.VLLM_OMNI_FISH_KVCACHE_ATTN
    if not value.strip():  # As Helm and Compose leave a variable that has no value.
        return Mode.ON
    for candidate in Mode:
        if value.strip().lower() in candidate.value:
            return candidate
    words = ", ".join(word for candidate in Mode for word in candidate.value)
    raise ValueError(f"{SWITCH} is {value!r}. Set it to one of {words}, or unset it.")


def refuse_if_required(cause: str) -> None:
    if mode() is Mode.REQUIRED:
        raise ValueError(
            f"{SWITCH}=required, but decode batches cannot take the fast path: {cause}. "
            f"Change that, or set {SWITCH}=on to let another kernel run them."
        )


def choose_backend(
    named: AttentionBackendEnum | None, vllm_config: "VllmConfig", layer: "AttentionSelectorConfig"
) -> AttentionBackendEnum | None:
    """The backend for a layer, or None for vLLM's own choice."""
    fish, model = AttentionBackendEnum.FISH_KVCACHE, vllm_config.model_config
    if model is None or named is fish:
        return named
    if ARCHITECTURE not in (model.architecture, *model.architectures) or mode() is Mode.OFF:
        return named
    if named is not None:
        refuse_if_required(f"--attention-backend is {named.name}")
        return named

    obstacles = ["this is not an NVIDIA GPU"]
    if current_platform.is_cuda():
        capability = current_platform.get_device_capability()
        obstacles = fish.get_class().validate_configuration(
            device_capability=capability, **layer._asdict()
        )
    if not obstacles:
        return fish
    refuse_if_required("; ".join(obstacles))
    logger.warning_once("Fish Speech runs without FISH_KVCACHE: %s.", "; ".join(obstacles))
    return None
