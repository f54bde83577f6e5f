"""The patched source, and the wheel that upstream's own build makes of it."""

import json
import platform
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from email import message_from_bytes

import pytest

from graft_tool.package.manifest import MANIFEST
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from support.projects import SOURCE, Checkout, new_file_diff, one_line_diff

ANSWER = "#define ANSWER 1"
# Like upstream's, this build takes its version from PKG-INFO and adds the device to it.
RELEASE = SOURCE | {
    "pyproject.toml": """\
[project]
name = "vllm"
dynamic = ["version", "dependencies"]

[project.scripts]
vllm = "vllm.core:main"

[tool.setuptools.packages.find]
include = ["vllm*"]
""",
    "setup.py": """\
import email, os
from setuptools import Extension, setup

version = email.message_from_file(open("PKG-INFO"))["Version"]
setup(
    version=f"{version}.{os.environ['VLLM_TARGET_DEVICE']}",
    ext_modules=[Extension("vllm._C", ["csrc/module.c"])],
    install_requires=open("requirements/common.txt").read().splitlines(),
)
""",
    "csrc/answer.h": f"{ANSWER}\n",
    "csrc/module.c": """\
#include <Python.h>
#include "answer.h"
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", ANSWER);
    return module;
}
""",
}
FEATURE = 'dependencies = ["mine>=3"]\n[entry-points."vllm.general_plugins"]\nmine = "a.b:c"\n'
FROM_SOURCE = ("--from-source", "--no-build-isolation")


@pytest.fixture
def fork(tmp_path):
    checkout = Checkout.small(tmp_path, RELEASE)
    checkout.environment |= {"VLLM_TARGET_DEVICE": "cpu", "PYTHON": sys.executable}
    checkout.add_patch("answer.patch", one_line_diff("csrc/answer.h", ANSWER, "#define ANSWER 42"))
    checkout.add_patch("data.patch", new_file_diff("vllm/tables/new.json"))
    checkout.write("vllm_overlay/demo/feature.toml", FEATURE)
    return checkout


def test_the_source_is_the_patched_tree_with_the_overlay(fork):
    fork.add_patch("test.patch", one_line_diff("tests/test_core.py", "test"))
    sdist = fork.build("source")
    assert sdist.read_bytes() == fork.build("source").read_bytes()
    with tarfile.open(sdist) as archive:
        files = {m.name.partition("/")[2]: archive.extractfile(m).read().decode() for m in archive}
    version = sdist.name.removeprefix("vllm-").removesuffix(".tar.gz")
    assert f"Version: {version}\n" in files["PKG-INFO"]
    assert files["csrc/answer.h"] == "#define ANSWER 42\n"
    assert files["tests/test_core.py"] == "changed\n"
    assert files["vllm_overlay/__init__.py"] == "overlay = True\n"
    assert files["requirements/common.txt"] == "numpy\nmine>=3\n"
    declared = tomllib.loads(files["pyproject.toml"])["project"]
    assert {*declared["scripts"]} == {"vllm", "vllm-graft"}
    assert declared["entry-points"] == {"vllm.general_plugins": {"mine": "a.b:c"}}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_patch_to_c_is_compiled(fork, tmp_path):
    assert "./build.sh --from-source" in fork.error_of("build")
    wheel = fork.build(*FROM_SOURCE)
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    script = (
        "import vllm._C, vllm.core, vllm_overlay; from importlib.metadata import *\n"
        "print(vllm._C.answer, vllm.core.line_5, vllm.__version__, version('vllm'))\n"
        "print(*requires('vllm'), *sorted(distribution('vllm').entry_points.names))"
    )
    output = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=site, text=True)
    version = wheel.name.split("-")[1]
    assert output.split() == [
        *("42", "patched", version, version),
        *("numpy", "mine>=3", "mine", "vllm", "vllm-graft"),
    ]
    assert version.endswith(".src.cpu")
    assert json.loads((site / MANIFEST).read_text())["version"] == version
    assert (site / "vllm/tables/new.json").read_text() == "new\n"


@pytest.mark.parametrize(
    ("variable", "words"),
    [("VLLM_USE_PRECOMPILED", "csrc/answer.h is not built"), ("VLLM_VERSION_OVERRIDE", "Unset it")],
)
def test_a_variable_that_would_ship_other_code_is_refused(fork, variable, words):
    fork.environment[variable] = "1"
    assert words in fork.error_of("build", *FROM_SOURCE)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_build_that_fails_or_drops_a_patch_leaves_no_wheel(fork):
    fork.add_patch("lost.patch", new_file_diff("vllm/CVS/lost.txt"))  # setuptools prunes it.
    assert "vllm/CVS/lost.txt anew or left it out" in fork.error_of("build", *FROM_SOURCE)
    fork.write("patches/answer.patch", one_line_diff("csrc/answer.h", ANSWER, "no C"))
    assert "upstream's build failed" in fork.error_of("build", *FROM_SOURCE)
    assert not list(fork.root.glob("dist/*"))


@pytest.mark.slow
def test_the_real_release_for_no_device(tmp_path):
    checkout = Checkout.real(tmp_path / "graft")
    checkout.environment |= {"VLLM_TARGET_DEVICE": "empty", "PYTHON": sys.executable}
    checkout.write("vllm_overlay/feature.toml", FEATURE)
    quick, compiled = checkout.shipped(), checkout.shipped(*FROM_SOURCE)
    official = Downloads.from_environment().fetch(Project().pins().wheel(platform.machine()))
    ours = quick.keys() - set(zipfile.ZipFile(official).namelist())
    assert {name for name in ours if not name.startswith("info/")} <= compiled.keys()
    differing = {name for name in compiled if compiled[name] != quick.get(name)}
    assert {name for name in differing if name[:5] != "info/"} == {"vllm/_version.py", MANIFEST}
    assert len(compiled) > 4000
    metadata = message_from_bytes(compiled["info/METADATA"])
    assert metadata["Version"].endswith(".src.empty")
    assert "mine>=3" in metadata.get_all("Requires-Dist")
    assert sorted(compiled["info/entry_points.txt"].split()) == sorted(
        quick["info/entry_points.txt"].split()
    )
