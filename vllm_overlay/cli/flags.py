"""The user's flags, read by vLLM's own parsers, and what an engine gets of them."""

import argparse
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

from vllm.benchmarks.datasets import add_dataset_parser
from vllm.entrypoints.common.cli_args import make_arg_parser

from vllm_overlay.cli.parser import Parser, refuse_stray
from vllm_overlay.cli.plan import stock_flags
from vllm_overlay.cli.secrets import Secrets, with_hidden


@cache
def serve_parser() -> Parser:
    try:
        return make_arg_parser(Parser())
    except RuntimeError as error:
        raise ValueError(f"vLLM cannot run here: {error} Check that nvidia-smi works.") from None


@cache
def dataset_parser() -> Parser:
    add_dataset_parser(parser := Parser())
    return parser


@dataclass(frozen=True)
class Flags:
    """Each flag with its values, under vLLM's name for it."""

    groups: Mapping[str, Sequence[str]]

    @classmethod
    def read(cls, words: Sequence[str]) -> Self:
        groups: dict[str, list[str]] = {}
        name = None
        for word in (words := serve_parser().plain_words(words)):
            if re.match(r"--?[A-Za-z]", word):
                flag, equals, value = word.partition("=")
                known = serve_parser().resolve(flag) or dataset_parser().resolve(flag)
                name, flag = known or (flag, flag)
                apart = equals and not value.startswith("-")
                groups.setdefault(name, []).extend(
                    [flag, value] if apart else [flag + equals + value]
                )
            elif name is None:
                refuse_stray(words, word)
            else:
                groups[name].append(word)
        return cls(groups)

    def words(self) -> list[str]:
        return [word for group in self.groups.values() for word in group]

    def shown(self) -> str:
        """For the screen and the results, which people pass on."""
        return shlex.join(with_hidden(self.words()))

    def with_secrets(self) -> "Flags":
        """Those flags that hold one."""
        return self.only(lambda name: bool(Secrets(self.groups[name])))

    def name_of(self, name: str) -> str:
        """The flag as the user would know it, without a value."""
        return self.groups[name][0].partition("=")[0]

    def only(self, keep: Callable[[str], bool]) -> "Flags":
        return Flags({name: group for name, group in self.groups.items() if keep(name)})

    def without(self, names: Collection[str]) -> "Flags":
        return self.only(lambda name: name not in names)

    def __or__(self, other: "Flags") -> "Flags":
        return Flags({**self.groups, **other.groups})

    def for_server(self) -> argparse.Namespace:
        if (parsed := serve_parser().parse_args(self.words())).model_tag:
            refuse_stray(self.words(), parsed.model_tag)
        return parsed

    def for_stock(self) -> "Flags":
        """Without all that turns a feature on. Speculation stays, since stock has it too."""
        return Flags.read(stock_flags(self.words()))

    def name_a_feature(self) -> bool:
        return self.for_stock() != self
