"""The serve flags in the recipes of the pinned sdist."""

import tarfile
from functools import cache

import yaml

from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from vllm_overlay.cli.flags.words import options


@cache
def recipes():
    """Each model's recipe, by its name on the hub."""
    found = {}
    with tarfile.open(Downloads.from_environment().fetch(Project().pins().sdist())) as archive:
        for member in archive:
            path = member.name.partition("/")[2]
            if path.startswith("recipes/models/") and path.endswith(".yaml"):
                name = path.removeprefix("recipes/models/").removesuffix(".yaml")
                found[name] = yaml.load(archive.extractfile(member), yaml.CSafeLoader)
    return found


def _lines(node):
    for key, value in node.items() if isinstance(node, dict) else ():
        if key in ("args", "base_args", "extra_args", "vllm_args") and isinstance(value, list):
            yield [*map(str, value)]
        else:
            yield from _lines(value)


def flags():
    """Each flag with each of its values, as words."""
    return sorted({tuple(group) for line in _lines(recipes()) for group in options(line)})
