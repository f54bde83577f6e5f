"""The user's flags, read by vLLM's own parsers, and what each server gets of them."""

import argparse
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn, Self

import yaml
from vllm.benchmarks.datasets import add_dataset_parser
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_overlay.cli.plan import stock_flags

# A pasted line may have these. They would take a server off loopback, lock the client out, or
# withhold what is measured.
SET_ASIDE = (
    *("host", "port", "uds", "grpc", "grpc_port", "api_key", "root_path", "enable_ssl_refresh"),
    *("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"),
    *("disable_log_stats", "max_logprobs", "logprobs_mode"),
)


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `vllm-graft compare --help` and `vllm serve --help=all`.")

    def plain_words(self, words: Sequence[str]) -> list[str]:
        """As argparse would get them: a --config file is read, and dotted keys are joined."""
        plain: list[str] = []

        class Recorder(FlexibleArgumentParser):
            def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
                plain.extend(args)
                return argparse.Namespace(), []

        try:
            Recorder(parents=[self], add_help=False).parse_args(["model", *words])
        except (AssertionError, AttributeError, IndexError, yaml.YAMLError) as error:
            self.error(f"a --config file or a dotted flag cannot be read ({error})")
        return plain[1:]

    def resolve(self, flag: str) -> tuple[str, str] | None:
        """vLLM's name for a flag, and the flag in full if it was abbreviated."""
        actions = self._option_string_actions
        fits = [flag] if flag in actions else [known for known in actions if known.startswith(flag)]
        return (actions[fits[0]].dest, fits[0]) if len(fits) == 1 else None


@cache
def serve_parser() -> _Parser:
    try:
        return make_arg_parser(_Parser())
    except RuntimeError as error:
        raise ValueError(f"vLLM cannot run here: {error} Check that nvidia-smi works.") from None


@cache
def dataset_parser() -> _Parser:
    add_dataset_parser(parser := _Parser())
    return parser


@dataclass(frozen=True)
class Flags:
    """Each flag with its values, under vLLM's name for it."""

    groups: Mapping[str, Sequence[str]]

    @classmethod
    def read(cls, words: Sequence[str]) -> Self:
        groups: dict[str, list[str]] = {}
        name = None
        for word in serve_parser().plain_words(words):
            if re.match(r"--?[A-Za-z]", word):
                flag, equals, value = word.partition("=")
                known = serve_parser().resolve(flag) or dataset_parser().resolve(flag)
                name, flag = known or (flag, flag)
                apart = equals and not value.startswith("-")
                groups.setdefault(name, []).extend(
                    [flag, value] if apart else [flag + equals + value]
                )
            elif name is None:
                _refuse_stray(word)
            else:
                groups[name].append(word)
        return cls(groups)

    def words(self) -> list[str]:
        return [word for group in self.groups.values() for word in group]

    def shown(self) -> str:
        """For the screen and the results, which people pass on."""
        hidden = {"hf_token": ["--hf-token", "HIDDEN"]} if "hf_token" in self.groups else {}
        return shlex.join(Flags({**self.groups, **hidden}).words())

    def only(self, keep: Callable[[str], bool]) -> "Flags":
        return Flags({name: group for name, group in self.groups.items() if keep(name)})

    def without(self, names: Collection[str]) -> "Flags":
        return self.only(lambda name: name not in names)

    def __or__(self, other: "Flags") -> "Flags":
        return Flags({**self.groups, **other.groups})

    def for_server(self) -> argparse.Namespace:
        if (parsed := serve_parser().parse_args(self.words())).model_tag:
            _refuse_stray(parsed.model_tag)
        return parsed

    def for_stock(self) -> "Flags":
        """Without all that turns a feature on. Speculation stays, since stock has it too."""
        return Flags.read(stock_flags(self.words()))

    def name_a_feature(self) -> bool:
        return self.for_stock() != self


def _refuse_stray(word: str) -> NoReturn:
    raise ValueError(f"{word!r} follows no flag that takes it. Name the model first, and once.")
