"""What a program could use in the latest release still works."""

import inspect
import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import vllm_overlay
from graft_tool.names.libraries import make_importable
from graft_tool.releases.downloads import Downloads
from vllm_overlay.common import aliases

NAMES = json.loads(Path(__file__).with_name("names.json").read_text())
NAMES |= json.loads(Path(__file__).with_name("tool_names.json").read_text())
# Importing these runs the command.
del NAMES["vllm_overlay.self_check.__main__"], NAMES["graft_tool.__main__"]
ROOT = Path(__file__).parents[2]


def accepts(function, positional, keyword_only, took_more):
    renamed = getattr(function, "renamed_arguments", {})
    positional = [renamed.get(n, n) for n in positional if n not in ("self", "cls")]
    keywords = dict.fromkeys(renamed.get(name, name) for name in keyword_only)
    signature = inspect.signature(function)
    today = [p for p in signature.parameters.values() if p.name not in ("self", "cls")]
    signature = signature.replace(parameters=today)
    bound = (signature.bind_partial if took_more else signature.bind)(*positional, **keywords)
    return all(name in bound.arguments and bound.arguments[name] == name for name in positional)


@pytest.mark.parametrize("path", NAMES)
def test_a_module_has_its_names_and_parameters(path):
    if path.startswith("graft_tool.names."):
        make_importable(Downloads.from_environment())
    module = import_module(path)
    for name, parameters in NAMES[path].items():
        owner, _, member = name.rpartition(".")
        holder = getattr(module, owner) if owner else module
        fields = (vars(c).get("__annotations__", ()) for c in getattr(holder, "__mro__", ()))
        if any(member in names for names in fields):
            continue
        found = getattr(holder, member)
        assert parameters is None or accepts(found, *parameters), name


def test_an_old_path_gives_the_same_module():
    for old, new in aliases.MODULES.items():
        if new and not new.endswith("__main__"):
            assert import_module(f"vllm_overlay.{old}") is import_module(f"vllm_overlay.{new}")
    from vllm_overlay import gpu, split_plan, split_schedule

    geometry = split_schedule.Geometry(32, 8, 128, 1)
    assert split_plan.most_items(geometry, gpu.GpuLimits(cores=8, shared_bytes=1), a_core=3) == 3
    assert not hasattr(split_plan, "no_such_name")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("vllm_overlay.self_check info --json", '"features"'),
        ("vllm_overlay.self_check verify --help", "FEATURE"),
        ("vllm_overlay.dotcache calibrate --help", "--out FILE [--text FILE]"),
        ("vllm_overlay.dotcache report --help", "server"),
        ("vllm_overlay.cli dotcache calibrate --help", "--out FILE [--text FILE]"),
        ("vllm_overlay.cli dotcache report --help", "server"),
    ],
)
def test_an_entry_runs(command, words):
    output = subprocess.check_output([sys.executable, "-P", "-m", *command.split()], text=True)
    assert words in " ".join(output.split())


def test_metrics_and_variables_keep_their_names():
    files = [*Path(vllm_overlay.__file__).parent.rglob("*.py"), *ROOT.glob("scripts/**/*.py")]
    files += [*ROOT.glob("harness/*.py"), ROOT / "scripts/environment"]
    words = {word for file in files for word in re.findall(r"[\w:]+", file.read_text())}
    words |= {word.rstrip(":") for word in words}
    released = Path(__file__).with_name("words.txt").read_text().split()
    assert sorted(set(released) - words) == []
