"""Whether this machine can run the kernels at all."""

import os

import torch

DEVICE = torch.device("cuda")
_OLDEST = (8, 0)
_NEEDED_GIB = 8


class UnusableError(Exception):
    pass


def visible_gpus() -> list[str]:
    """For each, the value of CUDA_VISIBLE_DEVICES that shows it alone."""
    count = torch.cuda.device_count()
    if named := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in named.split(",")][:count]
    return [str(index) for index in range(count)]


def describe() -> str:
    """The first visible GPU and the software around it. Raises if the checks cannot run there."""
    if torch.version.cuda is None:
        raise UnusableError(
            f"PyTorch {torch.__version__} was built without CUDA, and Graft's kernels need an "
            "NVIDIA GPU. Install the PyTorch that the wheel asks for."
        )
    if not torch.cuda.is_available():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f" CUDA_VISIBLE_DEVICES is {visible!r}."
        raise UnusableError(
            f"no usable NVIDIA GPU was found.{hint} Check that nvidia-smi works here and shows "
            f"CUDA {torch.version.cuda} or newer; a container must ask for a GPU."
        )
    import triton

    if triton.knobs.runtime.interpret:
        raise UnusableError("TRITON_INTERPRET keeps the kernels off the GPU. Unset it.")
    try:
        name, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
        free_gib = torch.cuda.mem_get_info()[0] / 2**30
    except RuntimeError as error:
        raise UnusableError(f"CUDA does not start: {error}. Check the GPU's driver.") from None
    refuse_unfit(name, capability, free_gib)
    return f"{name}, torch {torch.__version__}, Triton {triton.__version__}"


def refuse_unfit(name: str, capability: tuple[int, int], free_gib: float) -> None:
    if capability < _OLDEST:
        raise UnusableError(
            f"{name} is not supported: it has compute capability {capability[0]}.{capability[1]}, "
            f"and Graft's kernels need {_OLDEST[0]}.{_OLDEST[1]} (Ampere) or newer."
        )
    if free_gib < _NEEDED_GIB:
        raise UnusableError(
            f"{name} has {free_gib:.1f} GiB free, and the checks need {_NEEDED_GIB}. "
            "Run them before the server starts."
        )
