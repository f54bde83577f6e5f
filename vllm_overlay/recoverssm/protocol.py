"""What a kind of recurrent layer gives RecoverSSM, beside its own verify and prefill kernels."""

from abc import abstractmethod

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from vllm_overlay.recoverssm.kinds import ANY_KIND
from vllm_overlay.recoverssm.ops.tensors import ConvSpec, Records, RecordSpec
from vllm_overlay.recoverssm.planner import Planner
from vllm_overlay.recoverssm.slots import Slots


class RecurrentLayer(MambaBase):
    """A layer with a conv state, and maybe an SSM state into which a commit folds its records."""

    prefix: str
    slots: Slots  # Set by `bind_layers`, as is the next.
    planner: Planner

    @abstractmethod
    def get_record_spec(self) -> RecordSpec | None:
        """Describe the SSM state. With None, the layer has no `ssm_state` and no `records`."""

    def get_cache_checkpoint_alignment(self) -> int:
        return 1

    @property
    def conv_state(self) -> torch.Tensor:
        """The conv state as [blocks, channels, columns], in either of vLLM's layouts."""
        return self.kv_cache[0] if is_conv_state_dim_first() else self.kv_cache[0].transpose(1, 2)

    @property
    def ssm_state(self) -> torch.Tensor:
        return self.kv_cache[1]

    @property
    def records(self) -> Records:
        return self.slots.records[self.prefix]

    @property
    def saved_conv_states(self) -> torch.Tensor | None:
        """For each ring, the conv state at its last fold. None where no end state is kept."""
        return self.slots.saved_conv_states.get(self.prefix)


def bind_layers(vllm_config: VllmConfig, device: torch.device) -> tuple[Slots, Planner]:
    """Allocate the records of a loaded model, and give them to its layers."""
    layers = get_layers_from_vllm_config(vllm_config, RecurrentLayer)
    specs = {name: spec for name, layer in layers.items() if (spec := layer.get_record_spec())}
    if not layers:
        raise ValueError(
            f"RecoverSSM needs {ANY_KIND}, and {vllm_config.model_config.architecture} has "
            "none. Leave out --use-replayssm."
        )
    convs = {name: _conv_spec(layer, vllm_config) for name, layer in layers.items()}
    planner = Planner(slots := Slots(specs, convs, vllm_config, device))
    for layer in layers.values():
        layer.slots, layer.planner = slots, planner
    return slots, planner


def _conv_spec(layer: RecurrentLayer, vllm_config: VllmConfig) -> ConvSpec:
    channels, columns = layer.get_state_shape()[0][:: 1 if is_conv_state_dim_first() else -1]
    state_len = columns - vllm_config.num_speculative_tokens
    return ConvSpec(state_len, channels, layer.get_state_dtype()[0])
