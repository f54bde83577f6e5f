"""What is known of vLLM's KV connectors. Nothing is assumed of any other, such as a plugin's."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig

NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
OFFLOADING = ("OffloadingConnector", "SimpleCPUOffloadConnector")
# Their `wait_for_layer_load` and `save_kv_layer` do nothing.
WITHOUT_LAYER_HOOKS = (
    *NIXL, *OFFLOADING, "MooncakeStoreConnector", "HF3FSKVConnector", "DecodeBenchConnector"
)  # fmt: skip
# Stores that find a block by vLLM's hash of it.
KEYED_BY_BLOCK_HASH = (*OFFLOADING, "MooncakeStoreConnector", "UMBPStoreConnector")
# They hand one request's blocks to a peer, and keep nothing.
POINT_TO_POINT = (*NIXL, "MooncakeConnector", "MooncakePullConnector", "MoRIIOConnector")
# No block of theirs reaches another request.
LOCAL = (
    *("DecodeBenchConnector", "PrefillBenchConnector"),
    *("ExampleHiddenStatesConnector", "HiSparseConnector"),
)


def configured(vllm_config: "VllmConfig") -> list[tuple[str, dict[str, Any]]]:
    """Each connector's name and extra config, with a MultiConnector's children in its place."""
    if (transfer := vllm_config.kv_transfer_config) is None or not transfer.kv_connector:
        return []
    return _flattened(vars(transfer))


def _flattened(config: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    name, options = config["kv_connector"], config.get("kv_connector_extra_config") or {}
    if module := config.get("kv_connector_module_path"):
        return [(f"{module}.{name}", options)]
    if name == "MultiConnector":
        return [each for child in options.get("connectors", ()) for each in _flattened(child)]
    return [(name, options)]


def shares_blocks(vllm_config: "VllmConfig") -> bool:
    """Whether any connector may do more than offload to the engine's own memory."""
    return not all(
        {
            "OffloadingConnector": options.get("spec_name") in (None, "CPUOffloadingSpec"),
            "SimpleCPUOffloadConnector": options.get("kv_offload_backend") in (None, "cpu"),
        }.get(name)
        for name, options in configured(vllm_config)
    )


def is_keyed_by_block_hash(name: str, options: dict[str, Any]) -> bool:
    """A user can say so of a connector that we do not know."""
    return name in KEYED_BY_BLOCK_HASH or options.get("keyed_by_block_hash") is True
