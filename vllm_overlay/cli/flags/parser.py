"""vLLM's parser, with errors that repeat no value which it cannot place."""

import argparse
from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn

from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_overlay.cli.flags.words import CONFIG, config_path, flag_in, normalized, read_config
from vllm_overlay.cli.status import UsageError


class Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.rstrip('.')}. See `vllm serve --help=all`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses unknown words, and names only the flags: a value may be a secret."""
        parsed, others = super().parse_known_args(args, namespace)
        if flags := [*filter(None, map(flag_in, others))]:
            self.error(f"unrecognized arguments: {' '.join(flags)}")
        if others:
            refuse_stray(args, others[0])
        return parsed, others

    def _with_config_file(self, words: Sequence[str]) -> list[str]:
        """Puts the --config file's flags first, so that the others win."""
        if (path := config_path(words := normalized(words))) is None:
            return words
        read_config(path)  # For its messages.
        try:
            from_file = normalized(self.load_config_file(path))
        except TypeError as error:  # YAML has values that JSON has not, such as dates.
            raise ValueError(f"--config {path} cannot be read: {error}. Quote it.") from None
        at = words.index(CONFIG)
        return [*from_file, *words[:at], *words[at + 2 :]]

    def plain_words(self, words: Sequence[str]) -> list[str]:
        """The words as argparse gets them: a --config file is read, and dotted keys are joined."""
        plain: list[str] = []

        class WordCollector(FlexibleArgumentParser):
            def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
                plain.extend(args)
                return argparse.Namespace(), []

        try:
            WordCollector(add_help=False).parse_args(self._with_config_file(words))
        except IndexError:
            self.error("the last word is a dotted flag, and has no value")
        return plain

    def resolve(self, flag: str) -> tuple[str, str] | None:
        """vLLM's name for a flag, and the flag in full if it was abbreviated."""
        actions = self._option_string_actions
        fits = [flag] if flag in actions else [known for known in actions if known.startswith(flag)]
        return (actions[fits[0]].dest, fits[0]) if len(fits) == 1 else None


@cache
def serve_parser() -> Parser:
    try:
        return make_arg_parser(Parser(add_help=False))
    except RuntimeError as error:
        raise ValueError(f"vLLM cannot run here: {error} Check that nvidia-smi works.") from None


@cache
def dataset_parser() -> Parser:
    from vllm.benchmarks.datasets import add_dataset_parser  # It is slow, and `plan` needs none.

    add_dataset_parser(parser := Parser())
    return parser


def refuse_stray(words: Sequence[str], word: str) -> NoReturn:
    flags = [*filter(None, map(flag_in, words[: words.index(word)]))]
    raise UsageError(
        f"a word after {flags[-1] if flags else 'the model'} follows no flag that takes it. Name "
        "the model first and once, and quote a value that has spaces."
    )
