"""The kinds of recurrent layer that RecoverSSM takes, as a model's config shows them.

vLLM's config imports this module, so the layers' classes are only named here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_overlay.recoverssm.ops.tensors import CHUNK, HEAD_SIZES

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_STOCK = "vllm.model_executor.layers.mamba"
_OURS = "vllm_overlay.recoverssm"
# The names of the head size and the state size. The last are those of a pure Mamba2 model.
_MAMBA2_SIZES = (
    ("mamba_head_dim", "ssm_state_size"),
    ("mamba_d_head", "mamba_d_state"),
    ("mamba_headdim", "mamba_d_state"),
    ("head_dim", "state_size"),
)


@dataclass(frozen=True)
class Kind:
    # A config has such layers if it has all fields of one of these. The layer's class decides
    # when the model is built.
    fields: tuple[tuple[str, ...], ...]
    stock_layer: str  # As `pkgutil.resolve_name` takes it.
    layer: str
    # What its own kernels need of the target model and the engine, and whether each is met.
    needs: Callable[["ModelConfig", "VllmConfig"], dict[str, bool]]

    def sizes(self, model: "ModelConfig") -> list[int]:
        """The values of its fields. There are none if the model has no such layers."""
        text = model.hf_text_config
        found = (names for names in self.fields if all(hasattr(text, name) for name in names))
        return [getattr(text, name) for name in next(found, ())]


def _gdn_needs(model: "ModelConfig", _: "VllmConfig") -> dict[str, bool]:
    sizes = set(GDN.sizes(model)[1:])
    return {f"GDN head sizes in {HEAD_SIZES}, not {sorted(sizes)}": sizes <= set(HEAD_SIZES)}


def _mamba2_needs(model: "ModelConfig", vllm_config: "VllmConfig") -> dict[str, bool]:
    from vllm.config.cache import QUANTIZED_MAMBA_SSM_DTYPES

    size, dtype = MAMBA2.sizes(model)[1], vllm_config.cache_config.mamba_ssm_cache_dtype
    return {
        f"a Mamba2 state size in {HEAD_SIZES}, not {size}": size in HEAD_SIZES,
        f"a state of 16 or 32 bits, not --mamba-ssm-cache-dtype {dtype}": (
            dtype not in QUANTIZED_MAMBA_SSM_DTYPES
        ),
        "--mamba-prefill-backend triton": vllm_config.mamba_config.prefill_backend.name == "TRITON",
        # Once it is built and has a subclass of the layer, upstream's mode cannot take over.
        f"one of vLLM's own models, as a plugin's {model.architecture} may alter the layer": (
            not model.supports_replayssm or _is_vllms_own(model)
        ),
    } | _not_replaced(MAMBA2)


def _short_conv_needs(model: "ModelConfig", _: "VllmConfig") -> dict[str, bool]:
    (taps,) = SHORT_CONV.sizes(model)
    need = f"a conv_L_cache from 2 to {CHUNK + 1}, not {taps}"
    return {need: 2 <= taps <= CHUNK + 1} | _not_replaced(SHORT_CONV)


def _is_vllms_own(model: "ModelConfig") -> bool:
    if (entry := model.registry.models.get(model.architecture)) is None:
        return True  # An alias of one.
    return (getattr(entry, "module_name", None) or entry.model_cls.__module__).startswith("vllm.")


def _not_replaced(kind: Kind) -> dict[str, bool]:
    from vllm.model_executor.custom_op import op_registry_oot

    name = kind.stock_layer.partition(":")[2]
    return {f"vLLM's own {name}, which a plugin has replaced": name not in op_registry_oot}


GDN = Kind(
    (("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),),
    f"{_STOCK}.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention",
    f"{_OURS}.gdn.layer:RecoverSSMGatedDeltaNet",
    _gdn_needs,
)
MAMBA2 = Kind(
    _MAMBA2_SIZES,
    f"{_STOCK}.mamba_mixer2:MambaMixer2",
    f"{_OURS}.mamba2.layer:RecoverSSMMambaMixer2",
    _mamba2_needs,
)
SHORT_CONV = Kind(
    (("conv_L_cache",),),
    f"{_STOCK}.short_conv:ShortConv",
    f"{_OURS}.short_conv.layer:RecoverSSMShortConv",
    _short_conv_needs,
)
ANY_KIND = "Qwen's GDN layers, Mamba2 layers or LFM2's short convs"


def kind_of(model: "ModelConfig | None") -> Kind | None:
    if not (model and (model.is_hybrid or model.is_attention_free)):
        return None
    return next((kind for kind in (GDN, MAMBA2, SHORT_CONV) if kind.sizes(model)), None)
