"""Upstream's own uses of the modules and names that a patch takes away."""

import re
from collections.abc import Iterator

from graft_tool.names.api import Api, module_name
from graft_tool.names.findings import Finding, Kind, Place
from graft_tool.names.patched_source import PatchedSource
from graft_tool.names.syntax import bound_names, parse
from graft_tool.names.uses import Role, uses_in


def broken_importers(source: PatchedSource, api: Api) -> Iterator[tuple[Finding, Place]]:
    """`api` is that of the patched source."""
    lost = set(_lost(source))
    # Reading every file would take minutes.
    files = {path for name in lost for path in _files_naming(source, name)}
    stock = Api(source.stock.sources, source.stock.words)
    for use in uses_in(api, dict.fromkeys(sorted(files))):
        owner, name = use.reference.owner, use.reference.name
        if not owner or use.role is not Role.READ or api.find(path := f"{owner}.{name}"):
            continue
        # A use of the importer's own name for it says nothing new.
        if owner != module_name(use.place.path) and stock.find(path):
            detail = "a patch takes it away, but upstream still uses it"
            yield Finding(Kind.GONE, path, detail, not use.optional), use.place


def _lost(source: PatchedSource) -> Iterator[str]:
    for path, text in source.stock.sources.items():
        if path not in source.patched:
            yield module_name(path)
        elif text != source.patched[path]:
            before, after = (
                {*bound_names(parse(path, t).body)} for t in (text, source.patched[path])
            )
            yield from (f"{module_name(path)}.{name}" for name in before - after)


def _files_naming(source: PatchedSource, dotted: str) -> Iterator[str]:
    parent, _, name = dotted.rpartition(".")
    word, parent_word = (re.compile(rf"\b{each}\b") for each in (name, parent.rpartition(".")[2]))
    for path, text in source.patched.items():
        if path.startswith("vllm/") and name in text and word.search(text):
            relative = module_name(path).startswith(parent)
            if relative or parent_word.search(text):
                yield path
