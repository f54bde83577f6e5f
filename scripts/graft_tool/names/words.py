"""The words of a source tree, for the names whose owner's type is not known."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

_WORD = re.compile(r"\w+")
_FUNCTION = re.compile(r"def (\w+)(?=(\(.*?)(?::\n|\Z))", re.DOTALL)
_DEFINITIONS = (
    re.compile(r"(?:def|class) (\w+)"),
    re.compile(r"\n *(\w+)(?:: |,? = )"),
    re.compile(r"\.(\w+)(?:: |,? = )"),
    re.compile(r"(?:op_name=|register\w*\(\s*)\"(\w+)\""),
    re.compile(r"\"(\w+)\":"),
)


@dataclass(frozen=True)
class Words:
    mentioned: frozenset[str]
    defined: frozenset[str]  # Functions, classes, attributes and registered strings.
    functions: Mapping[str, Mapping[str, str]]  # Name, then path, to the parameters' text.

    @classmethod
    def of(cls, sources: Mapping[str, str]) -> Self:
        mentioned: set[str] = set()
        defined: set[str] = set()
        functions: dict[str, dict[str, str]] = {}
        for path, text in sources.items():
            mentioned.update(_WORD.findall(text))
            defined.update(*(pattern.findall(text) for pattern in _DEFINITIONS))
            for name, header in _FUNCTION.findall(text):
                headers = functions.setdefault(name, {})
                headers[path] = headers.get(path, "") + "".join(header.split())
        return cls(frozenset(mentioned), frozenset(defined), functions)

    def __or__(self, later: "Words") -> "Words":
        changed = {
            name: {**self.functions.get(name, {}), **headers}
            for name, headers in later.functions.items()
        }
        functions = {**self.functions, **changed}
        return Words(self.mentioned | later.mentioned, self.defined | later.defined, functions)
