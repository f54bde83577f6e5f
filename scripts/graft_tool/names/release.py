"""One release of upstream as the checks read it. A rebase keeps that between its commands."""

import marshal
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

from graft_tool.files import atomic_write
from graft_tool.names.host_copies import HostCopy, find_host_copies
from graft_tool.names.words import Words
from graft_tool.series.applying import SourceFile, python_text
from graft_tool.series.areas import in_wheel, is_left_out


@dataclass(frozen=True)
class Release:
    files: Mapping[str, SourceFile]  # Without the tests and the docs.
    sources: Mapping[str, str]  # The wheel's Python files.
    words: Words
    host_copies: Sequence[HostCopy]

    @classmethod
    def of(cls, files: Mapping[str, SourceFile]) -> Self:
        files = {path: file for path, file in files.items() if not is_left_out(path)}
        sources = _sources(files)
        return cls(files, sources, Words.of(sources), find_host_copies(sources))

    @classmethod
    def load(cls, path: Path) -> Self:
        files, words, copies = marshal.loads(path.read_bytes())
        files = {name: SourceFile(*file) for name, file in files.items()}
        return cls(files, _sources(files), Words(*words), [HostCopy(*copy) for copy in copies])

    def save(self, path: Path) -> None:
        files = {name: (file.data, file.executable) for name, file in self.files.items()}
        words, copies = tuple(vars(self.words).values()), list(map(astuple, self.host_copies))
        with atomic_write(path) as file:
            marshal.dump((files, words, copies), file)


def _sources(files: Mapping[str, SourceFile]) -> dict[str, str]:
    paths = (path for path in files if path.endswith(".py") and in_wheel(path))
    return {path: python_text(path, files[path].data) for path in paths}
