"""vLLM's CUDA platform, answering from a card's description. Its tensors are on `meta`."""

import gc

import torch
from vllm.platforms.cuda import CudaPlatformBase
from vllm.platforms.interface import DeviceCapability

from vllm_overlay.cli.plan.dry_run import card

CARD = card()
TOTAL_BYTES = int(CARD.gib * 2**30)
CONTEXT_BYTES = 750 * 2**20  # CUDA's context, with cuBLAS and the kernels that get loaded.


class DescribedCard(CudaPlatformBase):
    device_type = "meta"
    dist_backend = "gloo"
    weights_bytes = 0  # The worker sets it, since some parameters never reach the GPU.

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return CARD.name

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(*CARD.capability)

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return TOTAL_BYTES

    @classmethod
    def memory_allocated(cls, device: torch.device | None = None) -> int:
        """Bytes of every live tensor. A rank's process has frozen all that it did not make."""
        gc.collect()
        tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
        others = {tensor.untyped_storage() for tensor in tensors if tensor.is_meta}
        others -= {t.untyped_storage() for t in tensors if isinstance(t, torch.nn.Parameter)}
        return cls.weights_bytes + sum(storage.nbytes() for storage in others)

    memory_reserved = memory_allocated

    @classmethod
    def mem_get_info(cls, device: torch.device | None = None) -> tuple[int, int]:
        return TOTAL_BYTES - CONTEXT_BYTES - cls.memory_allocated(), TOTAL_BYTES

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device(cls.device_type)

    @classmethod
    def get_attn_backend_cls(cls, *arguments: object, **keywords: object) -> str:
        path = super().get_attn_backend_cls(*arguments, **keywords)
        if (name := path.rpartition(".")[2]) in ("FlashInferBackend", "TritonFlashInferBackend"):
            return f"{__package__}.flashinfer.{name}"
        return path

    @classmethod
    def device_count(cls) -> int:
        return 1024  # As many as the flags ask for.

    @classmethod
    def logical_device_id_to_visible_device_id(cls, device_id: int) -> int:
        return 0

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 132  # Only small scratch buffers depend on it.

    @classmethod
    def is_arch_support_pdl(cls) -> bool:
        return CARD.capability >= (9, 0)

    @classmethod
    def is_integrated_gpu(cls, device_id: int | None = 0) -> bool:
        return False

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )
