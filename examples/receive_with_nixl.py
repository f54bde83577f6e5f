"""Copy a loaded model from one process to another with NIXL. The target reads only config.json.

    python receive_with_nixl.py source MODEL handshake.json    # serves until it is stopped
    python receive_with_nixl.py target MODEL handshake.json

Needs `pip install nixl-cu13`. With no RDMA card, set UCX_TLS=tcp,self,cuda_copy UCX_NET_DEVICES=lo.
"""

import argparse
import json
import signal
import tempfile
import time
from pathlib import Path

import torch
from nixl_cu13 import nixl_agent
from vllm import EngineArgs, distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from vllm_overlay.scale_refresh import finish_receive, prepare_receive, runtime_tensors

TIMEOUT_S = 300


def serve(model: torch.nn.Module, handshake: Path) -> None:
    tensors = runtime_tensors(model)
    agent = nixl_agent("source")
    agent.register_memory(list(tensors.values()))
    offer = {
        "agent": agent.get_agent_metadata().hex(),
        "memory": "VRAM" if next(iter(tensors.values())).is_cuda else "DRAM",
        "regions": {
            name: (tensor.data_ptr(), tensor.nbytes, max(tensor.get_device(), 0))
            for name, tensor in tensors.items()
        },
    }
    draft = handshake.with_suffix(".partial")
    draft.write_text(json.dumps(offer))
    draft.rename(handshake)
    signal.pause()  # NIXL's own thread answers the reads.


def pull(model: torch.nn.Module, handshake: Path) -> None:
    """Overwrite the model's tensors with the source's. The host's copies know nothing of it."""
    offer = json.loads(handshake.read_text())
    tensors = runtime_tensors(model)
    for name, tensor in tensors.items():
        if name not in offer["regions"] or offer["regions"][name][1] != tensor.nbytes:
            raise ValueError(f"The source's {name} is unlike ours. Give both the same arguments.")

    agent = nixl_agent("target")
    registered = agent.register_memory(list(tensors.values()))
    source = agent.add_remote_agent(bytes.fromhex(offer["agent"]))
    ours = agent.get_xfer_descs(list(tensors.values()))
    theirs = agent.get_xfer_descs([tuple(offer["regions"][n]) for n in tensors], offer["memory"])
    transfer = agent.initialize_xfer("READ", ours, theirs, source)
    state, deadline = agent.transfer(transfer), time.monotonic() + TIMEOUT_S
    while state == "PROC" and time.monotonic() < deadline:
        time.sleep(0.001)
        state = agent.check_xfer_state(transfer)
    if state != "DONE":
        raise RuntimeError(f"The transfer ended as {state}. Is the source still running?")
    transfer.release()
    agent.remove_remote_agent(source)
    agent.deregister_memory(registered)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["source", "target"])
    parser.add_argument("model")
    parser.add_argument("handshake", type=Path, help="the source writes it when it is ready")
    args = parser.parse_args()
    if args.role == "target" and not args.handshake.exists():
        parser.error(f"{args.handshake} does not exist yet. Start the source, and wait for it.")

    arguments = EngineArgs(args.model, kv_cache_dtype="fp8", skip_tokenizer_init=True)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        # A worker has these groups already.
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        if args.role == "source":
            serve(get_model(vllm_config=config), args.handshake)
        else:
            model = prepare_receive(config)
            pull(model, args.handshake)
            for change in finish_receive(model).changes:
                print(f"{change.module}.{change.name}: {change.old:g} -> {change.new:g}")
        distributed.cleanup_dist_env_and_memory()


if __name__ == "__main__":
    main()
