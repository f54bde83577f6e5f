"""Which layers get FISH_KVCACHE, in which form, and what its switch says."""

from enum import Enum
from typing import TYPE_CHECKING

from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from vllm_overlay.fish_kvcache.mla import refusals

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

logger = init_logger(f"vllm.{__name__}")

ARCHITECTURE = "FishSpeechSlowARForConditionalGeneration"
SWITCH = "VLLM_OMNI_FISH_KVCACHE_ATTN"
# For layers that FLASH_ATTN cannot serve alone. Each is registered when a layer first needs it.
_FORMS = {
    "FISH_KVCACHE_IMAGES": "triton_backend.FishImageBackend",
    "FISH_KVCACHE_TRITON": "triton_backend.FishTritonBackend",
    "FISH_KVCACHE_MLA": "mla.backend.FishMLABackend",
}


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


def _is_fish_speech(vllm_config: "VllmConfig") -> bool:
    model = vllm_config.model_config
    if not hasattr(model, "architecture"):  # None, or a stand-in from upstream's tests.
        return False
    return ARCHITECTURE in (model.architecture, *model.architectures)


def is_on(vllm_config: "VllmConfig") -> bool:
    attention = vllm_config.attention_config
    named = AttentionBackendEnum.FISH_KVCACHE in (
        attention.backend,
        *attention.backend_per_kind.values(),
    )
    default = attention.backend is None and _is_fish_speech(vllm_config)
    return (named or default) and vllm_config.model_config is not None and mode() is not Mode.OFF


def choose_backend(
    named: AttentionBackendEnum | None, vllm_config: "VllmConfig", layer: "AttentionSelectorConfig"
) -> AttentionBackendEnum | None:
    """The backend for a layer, or None for vLLM's own choice."""
    fish = AttentionBackendEnum.FISH_KVCACHE
    if named is fish and layer.use_mla:
        if mode() is Mode.OFF:
            logger.info_once("%s is off, so vLLM chooses the backend for MLA.", SWITCH)
            return None
        refusals.check_layer(layer)
        return _form("FISH_KVCACHE_MLA")
    if named is fish:
        return _form_for(layer) if current_platform.is_cuda() else fish
    if not _is_fish_speech(vllm_config) or mode() is Mode.OFF:
        return named
    if named is not None:
        refuse_if_required(f"--attention-backend is {named.name}")
        return named

    obstacles = ["this is not an NVIDIA GPU"]
    if current_platform.is_cuda():
        obstacles = _obstacles(fish, layer)
    if not obstacles:
        return fish
    refuse_if_required("; ".join(obstacles))
    logger.warning_once("Fish Speech runs without FISH_KVCACHE: %s.", "; ".join(obstacles))
    return None


def _obstacles(backend: AttentionBackendEnum, layer: "AttentionSelectorConfig") -> list[str]:
    capability = current_platform.get_device_capability()
    return backend.get_class().validate_configuration(
        device_capability=capability, **layer._asdict()
    )


def _form(name: str) -> AttentionBackendEnum:
    if name not in AttentionBackendEnum.__members__:
        register_backend(name, f"{__package__}.{_FORMS[name]}")
    return AttentionBackendEnum[name]


def _form_for(layer: "AttentionSelectorConfig") -> AttentionBackendEnum:
    """The variant of the backend that fits, or the plain one, which vLLM then refuses."""
    fish = AttentionBackendEnum.FISH_KVCACHE
    for name in (
        "FISH_KVCACHE_IMAGES" if layer.use_mm_prefix else fish.name,
        "FISH_KVCACHE_TRITON",
    ):
        if not _obstacles(_form(name), layer):
            return _form(name)
    return fish
