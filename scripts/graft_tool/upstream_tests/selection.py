"""Which of upstream's test files concern the patched modules."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

# A module that more files import than this is a common type or setting to most of them.
_WIDELY_IMPORTED = 30


def select_files(tests: Mapping[str, str], patched: Iterable[str]) -> list[str]:
    """From each test file's text by its path."""
    chosen = set()
    for path in map(PurePosixPath, patched):
        if path.suffix != ".py":
            continue
        module = path.parent if path.stem == "__init__" else path.with_suffix("")
        users = _matching(tests, _import_of(module))
        if len(users) > _WIDELY_IMPORTED:
            users = {test for test in users if module.name in PurePosixPath(test).name}
        # These are named for the module or its package, which may export its names.
        names = (f"test_{module.name}.py", f"test_{module.parent.name}.py")
        namesakes = {
            test: text for test, text in tests.items() if PurePosixPath(test).name in names
        }
        chosen |= users | _matching(namesakes, _import_of(module.parent))
    return sorted(chosen)


def _import_of(module: PurePosixPath) -> str:
    parent, name = re.escape(".".join(module.parent.parts)), re.escape(module.name)
    dotted = re.escape(".".join(module.parts))
    return rf"\b{dotted}\b|from {parent} import (?:\([^)]*|.*)\b{name}\b"


def _matching(tests: Mapping[str, str], pattern: str) -> set[str]:
    return {test for test, text in tests.items() if re.search(pattern, text)}
