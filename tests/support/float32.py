"""A worker extension with which a float32 engine holds a bf16 model, and can prefill."""

import torch
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn

from harness import weights
from support import cpu_kernels

# Stock's chunk kernels refuse float32.
gdn.fla_chunk_gated_delta_rule = cpu_kernels.chunk_gated_delta_rule


class WorkerExtension(weights.WorkerExtension):
    def round_weights_to_bf16(self):
        for name, parameter in self.get_model().named_parameters():
            if parameter.dtype == torch.float32 and not name.endswith("A_log"):
                parameter.data.copy_(parameter.bfloat16())
