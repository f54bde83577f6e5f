"""When a request ends, in terms that the scheduler and the commit both apply."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from vllm_overlay.recoverssm.ops.tensors import ENDING_COLUMNS

if TYPE_CHECKING:
    from vllm.v1.request import Request

_MAX_STOP_TOKENS = ENDING_COLUMNS - 4


@dataclass(frozen=True)
class Ending:
    """Part of vLLM's `check_stop`: wherever this ends a request, that does too."""

    prefilled: int  # The request's tokens when it was scheduled.
    max_length: int
    block_size: int  # A divisor of every cache group's.
    stop_tokens: tuple[int, ...]

    @classmethod
    def of(cls, request: "Request", max_model_len: int, block_size: int) -> Self:
        parameters = request.sampling_params
        every = [parameters.eos_token_id, *sorted(parameters.stop_token_ids_set)]
        tokens = [token for token in every if token is not None and 0 <= token < 2**31]
        max_length = min(request.num_prompt_tokens + request.max_tokens, max_model_len)
        return cls(request.num_tokens, max_length, block_size, (*tokens[:_MAX_STOP_TOKENS],))

    def columns(self) -> list[int]:
        padding = [-1] * (_MAX_STOP_TOKENS - len(self.stop_tokens))
        return [self.prefilled, self.max_length, self.block_size, *self.stop_tokens, *padding]

    def state_length(self, length: int, last_token: int, interval: int) -> int | None:
        """The tokens that a finished request's page holds, if the commit has stopped it there.

        It stops none whose last token completes a block: vLLM may cache what a later step computes.
        """
        if last_token not in self.stop_tokens and length < self.max_length:
            return None
        folded = (length - 1) // interval * interval
        return folded if folded > self.prefilled and length % self.block_size else None
