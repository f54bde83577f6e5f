"""How a program's warps and registers are divided between its producer and its consumers."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

_REGISTERS_PER_SM = 2**16


class RoleConstants(NamedTuple):
    """`Roles` for a kernel. Under vLLM's JIT monitor, Triton writes its constants as JSON."""

    consumers: int
    consumer_registers: int
    producer_warps: int
    producer_registers: int
    shared_queries: bool
    depth: int


@dataclass(frozen=True)
class Roles:
    consumers: int  # Warp groups, each with 64 query rows.
    producer_registers: int  # Of a thread. The consumers get the rest.
    producer_warps: int = 4
    programs_per_sm: int = 1
    shared_queries: bool = False  # They lie in shared memory, and not in registers.
    depth: int = 0  # Tiles that the producer fetches ahead, if it must convert them.

    @property
    def registers(self) -> int:
        """Of a thread, at the launch."""
        threads = 32 * (4 * self.consumers + self.producer_warps) * self.programs_per_sm
        return min(_REGISTERS_PER_SM // threads, 255) // 8 * 8

    @property
    def consumer_registers(self) -> int:
        spare = (self.registers - self.producer_registers) * self.producer_warps
        return (self.registers + spare // (4 * self.consumers)) // 8 * 8

    @cached_property
    def arguments(self) -> dict[str, object]:
        """Of a launch."""
        constants = RoleConstants(*(getattr(self, name) for name in RoleConstants._fields))
        return {"ROLES": constants, "maxnreg": self.registers}


@dataclass(frozen=True)
class Settings:
    roles: Roles
    tile: int  # Tokens.
    stages: int
