"""Leaves out of a production line all that would reach production: ports, services and stores."""

import argparse
from collections.abc import Mapping
from typing import Any

from vllm_overlay.cli.flags.parsed import Flags

# These need a tokenizer and files of the server's machine, and change neither layers nor memory.
REASONING = (
    *("reasoning_parser", "reasoning_parser_plugin", "reasoning_config"),
    "structured_outputs_config",
)
_LEFT_OUT = (
    # Addresses, and what would lock the client out.
    *("host", "port", "uds", "grpc", "grpc_port", "api_key", "root_path", "enable_ssl_refresh"),
    *("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers", "middleware"),
    *("master_addr", "master_port", "data_parallel_address", "data_parallel_rpc_port"),
    *("data_parallel_supervisor_port", "headless_client_handshake_address"),
    # Other engines and services.
    *("kv_events_config", "ec_events_config", "ec_transfer_config", "ec_manager_config"),
    *("model_share_config", "weight_transfer_config", "mm_tensor_refs_config", "tool_server"),
    *("otlp_traces_endpoint", "collect_detailed_traces", "logging_config"),
    # Files and shared memory that a server writes.
    *("profiler_config", "watchdog_config", "mm_shm_cache_buffer_name"),
    *("mm_encoder_fp8_scale_save_path", "mm_encoder_fp8_scale_save_every_wrap"),
)
_OF_A_CLUSTER = (
    *("data_parallel_rank", "data_parallel_start_rank", "data_parallel_hybrid_lb"),
    *("data_parallel_external_lb", "data_parallel_multi_port_external_lb"),
)
# The starts of the keys that are left out of a JSON value.
_KEYS_LEFT_OUT = {
    "aux_output_config": ("object_",),
    "compilation_config": ("cache_dir", "debug_dump_path"),
    "engram_config": ("peer_group_",),
    "kv_transfer_config": ("engine_id",),  # It names the shared memory of an offload.
}
# These take weights from other engines, or offer their own.
_SHARING_LOADERS = ("ipc_cache", "model_share", "modelexpress", "mx")
_LOCAL_CONNECTORS = (
    *("OffloadingConnector", "SimpleCPUOffloadConnector", "HiSparseConnector"),
    *("DecodeBenchConnector", "PrefillBenchConnector"),
)
_VARIABLES_LEFT_OUT = (
    *("VLLM_API_KEY", "VLLM_PORT", "VLLM_DP_", "VLLM_LOGGING_CONFIG_PATH", "VLLM_DEBUG_DUMP_PATH"),
    *("VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME", "PROMETHEUS_MULTIPROC_DIR", "OTEL_"),
    "GRAFT_METRICS_ADDRESS",
)
_VARIABLES = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_VARIABLES["VLLM_NO_USAGE_STATS"] = "1"


def isolated(flags: Flags) -> tuple[Flags, list[str]]:
    """The flags to use, and the names of those that are left out."""
    parsed, names = flags.for_server(), [*_LEFT_OUT]
    flags, left_out = _this_machines_part(flags, parsed)
    if not _is_local(flags.settings("kv_transfer_config")):
        names += ["kv_transfer_config"]
    if parsed.kv_offloading_backend != "native":
        names += ["kv_offloading_backend", "kv_offloading_size"]
    if parsed.load_format.lower() in _SHARING_LOADERS:
        names += ["load_format", "model_loader_extra_config"]
    for name in ("distributed_executor_backend", "data_parallel_backend"):
        if getattr(parsed, name) in ("ray", "external_launcher"):  # They join a running cluster.
            names += [name]
    left_out += [flags.name_of(name) for name in names if name in flags.groups]
    flags = flags.without(names)
    for name in flags.groups:
        settings = flags.settings(name) if name in (*_KEYS_LEFT_OUT, "speculative_config") else {}
        if keys := [key for key, value in settings.items() if _is_shared(name, key, value)]:
            left_out += [f"{flags.name_of(name)}.{key}" for key in keys]
            flags |= flags.with_settings(name, dict.fromkeys(keys))
    return flags, left_out


def isolated_environment(environment: Mapping[str, str]) -> dict[str, str]:
    kept = {k: v for k, v in environment.items() if not k.startswith(_VARIABLES_LEFT_OUT)}
    return kept | _VARIABLES


def _this_machines_part(flags: Flags, parsed: argparse.Namespace) -> tuple[Flags, list[str]]:
    """Keeps this machine's data-parallel engines, behind one front end, and names what is left."""
    if spread := ["--headless"] * parsed.headless + ["--nnodes"] * (parsed.nnodes > 1):
        raise ValueError(f"this runs one server on one machine. Leave out {', '.join(spread)}.")
    names = [name for name in _OF_A_CLUSTER if name in flags.groups]
    size = local = parsed.data_parallel_size
    if parsed.data_parallel_size_local is not None:
        local = min(size, parsed.data_parallel_size_local or size)
    elif parsed.data_parallel_external_lb or parsed.data_parallel_rank is not None:
        local = 1
    left_out, flags = [*map(flags.name_of, names)], flags.without(names)
    if local < size or parsed.data_parallel_size_local == 0:
        flags = flags.without(["data_parallel_size_local"]) | Flags.read(["-dp", str(local)])
        left_out += [f"{size - local} of {size} data-parallel engines"] * (local < size)
    return flags, left_out


def _is_local(transfer: Mapping[str, Any]) -> bool:
    """Whether the connector is known to keep blocks in the engine's own memory."""
    extra = transfer.get("kv_connector_extra_config") or {}
    return (
        transfer.get("kv_connector") in (None, *_LOCAL_CONNECTORS)
        and not transfer.get("kv_connector_module_path")
        and extra.get("spec_name", "CPUOffloadingSpec") == "CPUOffloadingSpec"
        and extra.get("kv_offload_backend", "cpu") == "cpu"
    )


def _is_shared(name: str, key: str, value: object) -> bool:
    if key == "draft_load_config" and isinstance(value, dict):
        return str(value.get("load_format")).lower() in _SHARING_LOADERS
    return key.startswith(_KEYS_LEFT_OUT.get(name, ()))
