"""How a program's registers are divided between its producer and its consumers."""

from typing import NamedTuple, Self

_REGISTERS_PER_SM, _PRODUCER_REGISTERS = 2**16, 88


class Roles(NamedTuple):
    """Each is one warp group. Under vLLM's JIT monitor, Triton writes this tuple as JSON."""

    consumers: int
    registers: int  # Of any thread, at the launch.
    consumer_registers: int
    producer_registers: int

    @classmethod
    def divide(cls, consumers: int, programs_per_sm: int) -> Self:
        threads = 128 * (consumers + 1) * programs_per_sm
        registers = min(_REGISTERS_PER_SM // threads, 255) // 8 * 8
        share = (registers + (registers - _PRODUCER_REGISTERS) // consumers) // 8 * 8
        return cls(consumers, registers, share, _PRODUCER_REGISTERS)
