"""The modules, classes and members of one source tree.

A module is read when it is first asked for: all of vLLM would take minutes.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache

import griffe

from graft_tool.names.outline import node_of, outline
from graft_tool.names.syntax import bound_names, last_name
from graft_tool.names.words import Words
from graft_tool.series.contents import TEST_FOLDERS

PACKAGES = ("vllm", "vllm_overlay")
# Upstream's build compiles or vendors these, so the sdist has no source for them.
_BUILT = re.compile(
    r"vllm\.(\w*_C(_\w+)?|cumem_allocator|spinloop|(third_party|vllm_flash_attn)\..+)"
)
_INERT_BASES = {"ABC", "Generic", "Protocol", "object"}
_MAX_ALIASES = 20

# Stands for whatever exists but cannot be read, such as torch.
OUTSIDE = griffe.Attribute("outside")


def is_upstreams(definition: griffe.Object) -> bool:
    return definition.path.startswith("vllm.")


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


class Api:
    """Lookups give a definition, OUTSIDE, or None for a name that is not there."""

    def __init__(self, sources: Mapping[str, str], words: Words) -> None:
        self.sources, self.words = sources, words
        self.other: Api | None = None  # Another release, from which names are followed to this.
        self._paths = {module_name(path): path for path in sources}
        self._packages = {name.rpartition(".")[0] for name in self._paths} - {""}
        self.module = cache(self._read_module)
        self.lineage = cache(self._lineage)
        self.successors = cache(self._successors)
        self.run_time_names = cache(self._run_time_names)

    def find(self, path: str, *, moved: bool = False, depth: int = 0) -> griffe.Object | None:
        """By dotted path. With moved, also what the other release had there and is elsewhere."""
        parent, _, name = path.rpartition(".")
        if path.partition(".")[0] not in (*PACKAGES, *TEST_FOLDERS) or depth > _MAX_ALIASES:
            return OUTSIDE
        if not parent:
            return self.module(path)
        # A package may give a function the name of a submodule; in a longer path it is the module.
        owner = self.module(parent) or self.find(parent, moved=moved, depth=depth)
        found = self.member(owner, name, moved=moved, depth=depth) if owner else None
        if found is None and moved and self.other:
            return self._successor(self.other.find(path))
        return found

    def member(
        self,
        owner: griffe.Object,
        name: str,
        *,
        inherited: bool = False,
        moved: bool = False,
        depth: int = 0,
    ) -> griffe.Object | None:
        """With inherited, as super() would find it."""
        if owner.is_module:
            return self._module_member(owner, name, moved, depth + 1)
        if not owner.is_class:
            return OUTSIDE
        for cls in self.lineage(owner)[inherited:]:
            if cls is not None and (found := cls.members.get(name)):
                return self.find(found.target_path, depth=depth + 1) if found.is_alias else found
        return None

    def methods_named(self, name: str) -> list[griffe.Object]:
        """Upstream's, if there are so few that the name alone says what is meant."""
        paths = self.words.functions.get(name, {})
        modules = [self.module(module_name(path)) for path in paths] if len(paths) <= 4 else []
        owners = [o for m in modules if m for o in m.members.values() if not o.is_alias]
        found = (owner.members.get(name) for owner in owners)
        return [method for method in found if method and not method.is_alias and method.is_function]

    def is_readable(self, cls: griffe.Object) -> bool:
        """Whether every base class is in this tree, so that a missing member is surely missing."""
        return all(base is not None and base is not OUTSIDE for base in self.lineage(cls))

    def _read_module(self, name: str) -> griffe.Module | None:
        if name not in self._paths and name not in self._packages:
            return None
        path = self._paths.get(name, f"{name.replace('.', '/')}/__init__.py")
        package, _, last = name.rpartition(".")
        return outline(last, path, self.sources.get(path, ""), self.module(package))

    def _module_member(
        self, module: griffe.Module, name: str, moved: bool, depth: int
    ) -> griffe.Object | None:
        path = f"{module.path}.{name}"
        if (found := module.members.get(name)) and found.is_alias:
            return self.find(found.target_path, moved=moved, depth=depth)
        if found:
            # As in OldName = NewName.
            match node_of(found):
                case ast.Assign(value=ast.Name(other)) if other in module.members:
                    return self.find(f"{module.path}.{other}", depth=depth) or found
            return found
        if submodule := self.module(path):
            return submodule
        for key, star in module.members.items():
            if key.endswith("*") and (
                found := self.find(f"{star.target_path}.{name}", depth=depth)
            ):
                return found
        lazy = "__getattr__" in module.members and f'"{name}"' in self.sources[str(module.filepath)]
        built = module.is_init_module and _BUILT.fullmatch(path) and not self._other_has(path)
        return OUTSIDE if lazy or built or name in self.run_time_names(module) else None

    def _other_has(self, path: str) -> bool:
        package, _, name = path.rpartition(".")
        if not (self.other and (module := self.other.module(package))):
            return False
        return name in module.members or self.other.module(path) is not None

    def _run_time_names(self, module: griffe.Module) -> set[str]:
        names = set(bound_names(node_of(module).body, at_run_time=True))
        return names | {"__name__", "__file__", "__doc__", "__package__", "__path__", "__spec__"}

    def _lineage(self, cls: griffe.Class) -> list[griffe.Object | None]:
        """The class, then its bases in the order of lookup. None is a base that is gone."""
        lines = []
        for expression in node_of(cls).bases:
            if last_name(expression) in _INERT_BASES:
                continue
            base = self._base(cls, expression)
            readable = base is not None and base is not cls and base.is_class
            lines.append(self.lineage(base) if readable else [base and OUTSIDE])
        every = [base for line in lines for base in line]
        # A base that several lines share comes after all of its subclasses.
        return [cls, *reversed(dict.fromkeys(reversed(every)))]

    def _base(self, cls: griffe.Class, expression: ast.expr) -> griffe.Object | None:
        dotted = ast.unparse(expression).partition("[")[0]
        first = dotted.partition(".")[0]
        if not re.fullmatch(r"[\w.]+", dotted) or first not in cls.module.members:
            return OUTSIDE
        return self.find(f"{cls.module.path}.{dotted}", moved=True)

    def _successor(self, old: griffe.Object | None) -> griffe.Object | None:
        if old is None or old is OUTSIDE:
            return None
        if same := self.module(old.path) if old.is_module else self.find(old.path):
            return same
        if old.parent.is_class:
            return None
        paths = self.successors(old)
        return self.find(paths[0]) if paths else None

    def _successors(self, old: griffe.Object) -> list[str]:
        """Where a definition of the other release may have gone, the likeliest first."""
        assert self.other
        if old.is_module:
            return self._module_successors(old)
        inside = old.parent.is_class
        found = set(self._definitions(old.name, inside))
        found -= set(self.other._definitions(old.name, inside))
        words = set(re.split(r"[._]", old.path))
        return sorted(found, key=lambda path: (-len(words & set(re.split(r"[._]", path))), path))

    def _module_successors(self, old: griffe.Module) -> list[str]:
        own = [
            found for found in old.members.values() if not (found.is_alias or found.is_attribute)
        ]
        homes = Counter(path.rpartition(".")[0] for found in own for path in self.successors(found))
        return [home for home, _ in homes.most_common(3)]

    def _definitions(self, name: str, in_class: bool) -> Iterator[str]:
        indent = r"[ ]+(self\.)?" if in_class else ""
        pattern = re.compile(rf"^ *(def|class|async def) {name}\b|^{indent}{name} *[:=]", re.M)
        # A name as common as "forward" says nothing about where one method went.
        files = [path for path, text in self._upstream_files_with(name) if pattern.search(text)]
        for path in files if len(files) <= 20 else ():
            with suppress(SyntaxError):
                module = self.module(module_name(path))
                assert module
                classes = (found for found in module.members.values() if not found.is_alias)
                for owner in classes if in_class else [module]:
                    if name in owner.members and not owner.members[name].is_alias:
                        yield f"{owner.path}.{name}"

    def _upstream_files_with(self, name: str) -> Iterator[tuple[str, str]]:
        for path, text in self.sources.items():
            if name in text and path.startswith("vllm/"):
                yield path, text
