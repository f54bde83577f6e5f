"""What each kind of vLLM module keeps on the host, and which device scales that stands for.

A survey changes nothing and reads no tensor. `host_copies.toml` lists upstream's copies.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import nn

_SCALED_CACHES = ("fp8", "nvfp4", "mxfp4")
_PACKED_CACHES = ("fp8_ds_mla", "nvfp4_ds_mla")  # The scales are inside each record.
# (device scale, its float, its tensor for kernels that read on the host)
_ATTENTION = (
    ("_q_scale", "_q_scale_float", None),
    ("_k_scale", "_k_scale_float", "_k_scale_cpu"),
    ("_v_scale", "_v_scale_float", "_v_scale_cpu"),
)
_ATTENTION_FLOATS = frozenset(name for _, name, _ in _ATTENTION)
_DEEPSEEK_FLOATS = frozenset({"_flashinfer_fp8_bmm1_scale", "_flashinfer_fp8_bmm2_scale"})


# Plain tuples, which are several times cheaper to build than named ones.
Key = tuple[str, str]  # A module's name, and an attribute's.
# The attribute of this module must be the factor times the maxima of these scales.
FloatCopy = tuple[Key, nn.Module, float, tuple[int, ...]]
# This attribute of this module is a tensor, and must hold the maximum of this scale.
TensorCopy = tuple[str, nn.Module, int]


@dataclass
class Survey:
    # The device's scales. Copies name them by their index here.
    keys: list[Key] = field(default_factory=list)
    scales: list[torch.Tensor] = field(default_factory=list)
    floats: list[FloatCopy] = field(default_factory=list)
    tensors: list[TensorCopy] = field(default_factory=list)
    # (owner, name) of what the next forward fills in when it finds None.
    lazy: list[tuple[object, str]] = field(default_factory=list)
    # The scales in which 0 stands for one that the checkpoint lacks. If all are 0, 1 is used.
    optional: set[int] = field(default_factory=set)
    # Why the refresh cannot vouch for a module.
    faults: list[str] = field(default_factory=list)


class _ContractError(Exception):
    pass


def survey(model: nn.Module) -> Survey:
    found = Survey()
    for name, module in _marked_modules(model):
        try:
            _add_module(found, name, module)
        except _ContractError as error:
            found.faults.append(f"{name} ({type(module).__name__}) {error}")
    return found


def read_values(tensors: Sequence[torch.Tensor]) -> list[list[float]]:
    """The elements of each tensor, in one copy from the device."""
    devices = set(map(torch.Tensor.get_device, tensors))
    if len(devices) > 1:  # Some are offloaded to the host.
        tensors = [tensor.to(max(devices)) for tensor in tensors]
    with torch.no_grad():
        flat = torch._utils._flatten_dense_tensors(tensors).tolist() if tensors else []
    ends = accumulate(map(torch.Tensor.numel, tensors), initial=0)
    return [flat[start:end] for start, end in pairwise(ends)]


def _marked_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that can hold a scale. `named_modules` takes longer than a whole refresh."""
    seen = set()
    parents: list[tuple[str, dict[str, nn.Module | None]]] = [("", {"": model})]
    for prefix, children in parents:
        for name, module in children.items():
            if module is None:
                continue
            state = module.__dict__
            marked = (
                "kv_cache_dtype" in state
                or "_k_scale_float" in state
                or "flint_global_scale" in state
                or "l2_activation_scale" in state
            )
            if (marked or state["_modules"]) and module not in seen:
                seen.add(module)
                parents.append((name and f"{prefix}{name}.", state["_modules"]))
                if marked:
                    yield prefix + name or type(module).__name__, module


def _add_module(found: Survey, name: str, module: nn.Module) -> None:
    state = vars(module)
    cache = state.get("kv_cache_dtype", "fp8")
    scaled = isinstance(cache, str) and has_static_scales(cache)

    if not state.keys().isdisjoint(_ATTENTION_FLOATS):
        _add_lazy(found, module)
        # Other caches leave the buffers unset, while FlashInfer still applies the floats.
        if scaled:
            _add_attention(found, name, module)
    elif not state.keys().isdisjoint(_DEEPSEEK_FLOATS):
        q = _add_scale(found, name, module, "_flashinfer_fp8_q_scale")
        kv = _add_scale(found, name, module, "_flashinfer_fp8_kv_scale")
        softmax = _float(module, "scale")
        _add_float(found, (name, "_flashinfer_fp8_bmm1_scale"), module, softmax, (q, kv))
        _add_float(found, (name, "_flashinfer_fp8_bmm2_scale"), module, 1.0, (kv,))
        if "_draft_ctx_plain" in state:  # Whether that scale is 1.
            found.lazy.append((module, "_draft_ctx_plain"))
    elif "flint_global_scale" in state:
        scale = _add_scale(found, name, module, "weight_global_scale")
        _add_float(found, (name, "flint_global_scale"), module, 1.0, (scale,))
    elif "l2_activation_scale" in state:
        is_deep_gemm = _is_a(module, "DeepGemmMegaMoEExperts")
        if not is_deep_gemm or hasattr(module, "w2_input_scale"):  # Only NVFP4 has it there.
            scale = _add_scale(found, name, module, "w2_input_scale")
            _add_float(found, (name, "l2_activation_scale"), module, 1.0, (scale,))
            found.optional |= {scale} if is_deep_gemm else set()
    elif scaled and _is_a(module, "AttentionLayerBase") and not _is_a(module, "MambaBase"):
        if _is_a(module, "InklingAttention"):  # No host copies, but its KV cache depends on these.
            _add_scale(found, name, module, "k_scale")
            _add_scale(found, name, module, "v_scale")
        elif cache not in _PACKED_CACHES:
            raise _ContractError(f"has a {cache} KV cache, but none of the known host scales")


def _add_attention(found: Survey, name: str, layer: nn.Module) -> None:
    state = layer.__dict__
    for source, as_float, as_tensor in _ATTENTION:
        scale = _add_scale(found, name, layer, source)
        if not isinstance(state.get(as_float), float):
            raise _ContractError(f"lacks the float {as_float}")
        found.floats.append(((name, as_float), layer, 1.0, (scale,)))
        if as_tensor and as_tensor in state:
            tensor = state[as_tensor]
            if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
                raise _ContractError(f"lacks the floating-point tensor {as_tensor}")
            found.tensors.append((as_tensor, layer, scale))


def _add_lazy(found: Survey, layer: nn.Module) -> None:
    """Add all lazy values: FlashInfer divides `bmm2_scale` by `_o_scale_float` in place."""
    if layer.__dict__.get("_o_scale_float") is not None:
        found.lazy.append((layer, "_o_scale_float"))
    impl = getattr(layer, "impl", None)
    state = getattr(impl, "__dict__", {})
    names: tuple[str, ...] = ("bmm1_scale", "bmm2_scale", "o_sf_scale")
    if "output_scale" in state and _is_a(impl, "TokenspeedMLAImpl"):
        names += ("softmax_scale", "output_scale")  # Elsewhere these names are constants.
    for name in names:
        if name in state:
            found.lazy.append((impl, name))


def _add_scale(found: Survey, module_name: str, module: nn.Module, name: str) -> int:
    tensor = module._buffers.get(name)
    if tensor is None:
        tensor = getattr(module, name, None)
    if not isinstance(tensor, torch.Tensor):
        raise _ContractError(f"lacks the tensor {name}")
    if tensor.is_meta or not tensor.is_floating_point() or not tensor.numel():
        kind = f"{tensor.dtype}, shape {tuple(tensor.shape)}, on {tensor.device}"
        raise _ContractError(f"has no floating-point values in {name} ({kind})")
    found.keys.append((module_name, name))
    found.scales.append(tensor)
    return len(found.scales) - 1


def _add_float(
    found: Survey, key: Key, module: nn.Module, factor: float, scales: tuple[int, ...]
) -> None:
    _float(module, key[1])
    found.floats.append((key, module, factor, scales))


def _float(module: nn.Module, name: str) -> float:
    value = module.__dict__.get(name)
    if not isinstance(value, float):
        raise _ContractError(f"lacks the float {name}")
    return value


def has_static_scales(cache: str) -> bool:
    return cache.startswith(_SCALED_CACHES) and not cache.endswith("per_token_head")


def _is_a(value: object, name: str) -> bool:
    """Match a base class by name, since importing it would load its model and kernels."""
    return name in [base.__name__ for base in type(value).__mro__]
