"""The choice of the kernels that a layer's forward pass launches, and of their grids."""

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context

from vllm_overlay.common import warm_up
from vllm_overlay.recoverssm.builder import RecurrentMetadata
from vllm_overlay.recoverssm.config import max_capture_tokens
from vllm_overlay.recoverssm.ops.layout import BatchLayout
from vllm_overlay.recoverssm.ops.tensors import Prefills, VerifyRows

# Verify's grid in a mixed graph. Programs loop over further rows.
_MIXED_GRAPH_ROWS = 128


class Launches:
    def __init__(self, vllm_config: VllmConfig) -> None:
        self._has_mixed_graphs = max_capture_tokens(vllm_config) > 0

    def choose(
        self, metadata: RecurrentMetadata, tokens: int
    ) -> tuple[list[VerifyRows], Prefills | None]:
        layout, requests = metadata.layout, metadata.requests
        assert layout and requests
        if get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
            # The graph will serve any batch of so many tokens.
            grid = layout.first_rows(min(tokens, _MIXED_GRAPH_ROWS), persistent=True)
            return [grid], layout.prefills
        rows = [layout.first_rows(len(requests.lengths))] if requests.num_spec_decodes else []
        prefilling = requests.num_prefills > 0 and not metadata.stock_prefills
        if not metadata.stock_prefills and (empty := self.warm_up(layout)):
            rows, prefilling = rows + empty, True
        return rows, layout.prefills if prefilling else None

    @warm_up.once
    def warm_up(self, layout: BatchLayout) -> list[VerifyRows]:
        """Return an empty grid of each variant, to compile it in vLLM's first dummy batch."""
        return [layout.first_rows(0, persistent=each) for each in {False, self._has_mixed_graphs}]
