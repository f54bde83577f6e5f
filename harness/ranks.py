"""Engine arguments for several ranks, in an `Engine` or a `Server`.

    Engine("llama", **ranks.arguments(tensor=2))

Each rank takes a GPU of its own, unless GRAFT_DEVICE_IDS names the ranks' GPUs, such as `0,0` on
a host that lets them share one.
"""

import os
from unittest import SkipTest

import torch

VARIABLE = "GRAFT_DEVICE_IDS"


def device_ids(count: int) -> list[int]:
    """The GPU of each rank. With too few it raises `SkipTest`, which pytest takes as a skip."""
    visible = range(torch.cuda.device_count())
    ids = list(visible)
    if named := os.environ.get(VARIABLE):
        ids = [int(part) if part.strip().isdecimal() else -1 for part in named.split(",")]
        if not set(ids) <= set(visible):
            raise ValueError(
                f"{VARIABLE} is {named!r}, and {len(visible)} GPUs are visible. "
                "Give the number of a visible GPU for each rank, such as 0,1."
            )
    if len(ids) < count:
        raise SkipTest(f"needs {count} GPUs, or {VARIABLE} with one for each of {count} ranks")
    return ids[:count]


def arguments(*, tensor: int = 1, pipeline: int = 1, data: int = 1) -> dict[str, object]:
    """Skips the calling test or fixture where these ranks cannot run."""
    ids = device_ids(tensor * pipeline * data)
    chosen: dict[str, object] = {
        "tensor_parallel_size": tensor,
        "pipeline_parallel_size": pipeline,
        "data_parallel_size": data,
        "device_ids": ids,
    }
    if tensor * pipeline > 1:
        chosen["distributed_executor_backend"] = "mp"
    if len(set(ids)) < len(ids):
        chosen["disable_custom_all_reduce"] = True  # It maps the memory of other GPUs.
    return chosen
