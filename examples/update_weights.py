"""Give a running server new weights by NCCL, from pause to resume. A trainer does the same.

    export VLLM_SERVER_DEV_MODE=1
    vllm serve MODEL --kv-cache-dtype fp8 --weight-transfer-config '{"backend": "nccl"}' &
    python update_weights.py http://127.0.0.1:8000 CHECKPOINT --device 1

Every call here is vLLM's own. The scales, the graphs and the KV cache follow without another.
"""

import argparse
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import requests
import torch
from safetensors.torch import load_file
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
from vllm.plugins import load_general_plugins
from vllm.utils.network_utils import get_open_port

TIMEOUT_S = 300


class Checkpoint(WeightSource):
    """It stands for the trainer's model, for which vLLM has `ModuleSource(model)`."""

    def __init__(self, files: list[Path]) -> None:
        self.tensors = {name: t.cuda() for file in files for name, t in load_file(file).items()}

    @cached_property
    def metadata(self) -> list[ParamMeta]:
        return [ParamMeta(name, t.dtype, tuple(t.shape)) for name, t in self.tensors.items()]

    def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from self.tensors.items()


def call(method: str, url: str) -> requests.Response:
    response = requests.request(method, url, timeout=TIMEOUT_S)
    response.raise_for_status()
    return response


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("server", help="its URL")
    parser.add_argument("checkpoint", type=Path, help="a folder of safetensors files")
    parser.add_argument("--device", type=int, default=0, help="a GPU that the server does not use")
    parser.add_argument("--address", default="127.0.0.1", help="this host, as the server sees it")
    args = parser.parse_args()
    if not (files := sorted(args.checkpoint.glob("*.safetensors"))):
        parser.error(f"{args.checkpoint} holds no safetensors file.")

    load_general_plugins()  # As the server has, since they may add transfer backends.
    torch.cuda.set_device(args.device)
    server = args.server.rstrip("/")
    workers = call("GET", f"{server}/get_world_size").json()["world_size"]
    trainer = WeightTransferTrainerFactory.trainer_init(
        init_info=NCCLTrainerInitInfo(
            master_address=args.address, master_port=get_open_port(), world_size=1 + workers, rank=0
        ),
        client=HTTPVLLMWeightSyncClient(server, TIMEOUT_S),
        source=Checkpoint(files),
    )

    call("POST", f"{server}/pause?mode=keep")  # Requests wait, and go on with the new weights.
    trainer.send_weights()  # It raises if a scale is not finite and positive.
    call("POST", f"{server}/resume")  # If a scale has changed, this captures the graphs again.
    print(f"Sent {args.checkpoint} to {workers} workers.")


if __name__ == "__main__":
    main()
