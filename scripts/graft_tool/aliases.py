"""Released module paths that have moved. Each name still leads to the same object."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ROOT = "graft_tool."

# The released path, and the modules that hold its names today. Where the path is now a package,
# that package sets `__getattr__ = aliases.released_names(__name__)`.
MODULES = {
    "archive": ["package.zip_writer"],
    "build": ["package.build"],
    "catalog": ["releases.catalog"],
    "check": ["lint", "names.check"],
    "commits": ["worktree.commits"],
    "contents": ["series.contents"],
    "downloads": ["releases.downloads"],
    "engines": ["package.container_engines"],
    "findings": ["names.findings"],
    "image": ["package.image"],
    "importing": ["worktree.importing"],
    "index": ["releases.index"],
    "layer": ["package.image_layer"],
    "libraries": ["names.libraries"],
    "manifest": ["package.manifest"],
    "merge": ["rebase.merge"],
    "patch": ["series.patch", "series.areas", "series.messages"],
    "patched": ["names.patched_source"],
    "pip_settings": ["releases.pip_settings"],
    "plan": ["rebase.plan"],
    "rebase": ["rebase.steps"],
    "release": ["releases.pins"],
    "report": ["rebase.report"],
    "series": ["series.listing"],
    "source": ["series.applying", "releases.sdist"],
    "tree": ["worktree.tree", "worktree.user_work"],
    "upgrade": ["rebase.two_releases"],
    "wheel": ["package.wheel", "package.metadata"],
}


def released_names(path: str) -> Callable[[str], Any]:
    """The `__getattr__` of a released module whose names are in several places, or further down."""

    def find(name: str) -> Any:
        for home in () if name.startswith("__") else MODULES[path.removeprefix(_ROOT)]:
            if name in (names := vars(import_module(_ROOT + home))):
                return names[name]
        raise AttributeError(f"module {path!r} has no attribute {name!r}")

    return find


class _Importer:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        loader: Any = self
        known = name.startswith(_ROOT) and name.removeprefix(_ROOT) in MODULES
        return ModuleSpec(name, loader) if known else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home, *others = MODULES[module.__name__.removeprefix(_ROOT)]
        if others:
            vars(module)["__getattr__"] = released_names(module.__name__)
        else:
            sys.modules[module.__name__] = import_module(_ROOT + home)


def install() -> None:
    # Last in line, so that a package of the same name is found first.
    sys.meta_path.append(_Importer())
