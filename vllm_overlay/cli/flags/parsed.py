"""The user's flags, under the names that vLLM's own parsers give them."""

import argparse
import json
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from vllm_overlay.cli.flags.parser import dataset_parser, refuse_stray, serve_parser
from vllm_overlay.cli.flags.words import FLAG, options
from vllm_overlay.cli.secrets import Secrets, with_hidden


@dataclass(frozen=True)
class Flags:
    """Each flag with its values, under vLLM's name for it."""

    groups: Mapping[str, Sequence[str]]

    @classmethod
    def read(cls, words: Sequence[str]) -> Self:
        groups: dict[str, list[str]] = {}
        for first, *values in options(words := serve_parser().plain_words(words)):
            if not FLAG.match(first):
                refuse_stray(words, first)
            flag, equals, value = first.partition("=")
            known = serve_parser().resolve(flag) or dataset_parser().resolve(flag)
            name, flag = known or (flag, flag)
            own = [flag, value] if equals and value[:1] != "-" else [flag + equals + value]
            groups.setdefault(name, []).extend(own + values)
        return cls(groups)

    def words(self) -> list[str]:
        return [word for group in self.groups.values() for word in group]

    def shown(self) -> str:
        """The flags with their secrets hidden, for the screen and the results."""
        return shlex.join(with_hidden(self.words()))

    def with_secrets(self) -> "Flags":
        """The flags that hold a secret."""
        return self.only(lambda name: bool(Secrets(self.groups[name])))

    def name_of(self, name: str) -> str:
        """The flag as the user would know it, without a value."""
        return self.groups[name][0].partition("=")[0]

    def value(self, name: str) -> str:
        """The flag's last value, which is the one that counts, or its last word if it has none."""
        word = self.groups.get(name, [""])[-1]
        return word.split("=", 1)[-1] if word.startswith("-") else word

    def settings(self, name: str) -> dict[str, Any]:
        """The flag's JSON object, or an empty one. vLLM's parser reports one that is malformed."""
        try:
            return dict(json.loads(self.value(name)))
        except (TypeError, ValueError):
            return {}

    def with_settings(self, name: str, changes: Mapping[str, object]) -> "Flags":
        """That flag alone, with some keys of its JSON object replaced. None removes a key."""
        kept = {key: value for key, value in self.settings(name).items() if key not in changes}
        kept |= {key: value for key, value in changes.items() if value is not None}
        flag = self.name_of(name) if name in self.groups else f"--{name.replace('_', '-')}"
        return Flags({name: [flag, json.dumps(kept)]})

    def changed_from(self, other: "Flags") -> "Flags":
        return self.only(lambda name: self.groups[name] != other.groups.get(name))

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
