"""Patches to requirements and a feature's declarations, in the wheel's metadata."""

import configparser
import platform
import zipfile
from email import message_from_bytes

import pytest
from packaging.requirements import Requirement as Reference

from graft_tool.errors import GraftError
from graft_tool.package.metadata import MetadataEdits, requirements_of
from graft_tool.package.requirements import Requirement
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.sdist import read_touched
from graft_tool.series.applying import Change, SourceFile
from support.projects import SOURCE, Checkout, one_line_diff

CUDA = "requirements/cuda.txt"
COMMON = "Web_Kit[b, a] >= 1.0, < 2; python_version > '3.9'  # A floor."
LISTS = {
    "requirements/common.txt": f"{COMMON}\n",
    CUDA: "-r common.txt\n-r gpu.txt\ncubins==1\ndsl[cu13]==4\n",
    "requirements/gpu.txt": "torch==2\n",
    "requirements/rocm.txt": "amd==1\n",
    "requirements/test/cuda.txt": "pytest==8\n",
}
WEB_KIT = 'web-kit[a,b]<2,>=1.0; python_version > "3.9"'
# As upstream's build does, this one keeps one line out and rewrites another.
REQUIRES = [WEB_KIT, "torch==2", "dsl==4", 'torch; extra == "bench"']
FEATURE = """\
dependencies = ["mine >= 3", "torch==2"]
[scripts]
my-tool = "vllm_overlay.demo.tool:main"
[entry-points."vllm.general_plugins"]
Mine = "vllm_overlay.demo.plugin:register"
"""


@pytest.fixture
def small(tmp_path):
    return Checkout.small(tmp_path, SOURCE | LISTS, REQUIRES)


def required(metadata):
    return {Reference(line) for line in message_from_bytes(metadata).get_all("Requires-Dist")}


def requirements(*lines):
    return set(map(Reference, lines))


def test_a_fix_is_imported_exported_and_reaches_the_metadata(small, tmp_path):
    fix = one_line_diff("requirements/common.txt", COMMON, "web-kit[a,b] >= 1.5  # A CVE.")
    for path, old, new in [
        ("requirements/gpu.txt", "torch==2", "numba"),
        ("requirements/rocm.txt", "amd==1", "amd==2"),
        ("requirements/test/cuda.txt", "does not apply", "pytest==9"),
    ]:
        fix += one_line_diff(path, old, new).partition("---\n")[2]
    (tmp_path / "fix.patch").write_text(fix)
    small.graft("import", tmp_path / "fix.patch")
    small.graft("checkout")
    small.graft("export", "--force")
    assert small.report("check")["exit"] == 0
    assert required(small.shipped()["info/METADATA"]) == requirements(
        "web-kit[a,b]>=1.5", "numba", *REQUIRES[2:]
    )


def change_cuda(small, old, new):
    lines = (f"-{x}\n+{new}\n" if x == old else f" {x}\n" for x in LISTS[CUDA].splitlines())
    small.add_patch("pin.patch", f"--- a/{CUDA}\n+++ b/{CUDA}\n@@ -1,4 +1,4 @@\n{''.join(lines)}")


def test_what_upstreams_build_keeps_out_stays_out(small):
    change_cuda(small, "cubins==1", "cubins==2")
    assert "keeps cubins out" in small.run("build.sh").stderr
    assert required(small.shipped()["info/METADATA"]) == requirements(*REQUIRES)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("dsl[cu13]==4", "dsl[cu13]==5", "--from-source"),
        ("cubins==1", "cubins = 2", "cuda.txt holds 'cubins = 2'"),
        ("-r gpu.txt", "-r lost.txt", "includes requirements/lost.txt"),
    ],
)
def test_a_change_that_cannot_be_made_stops_the_build(small, old, new, words):
    change_cuda(small, old, new)
    assert words in small.error_of("build")


def test_a_feature_declares_dependencies_and_entry_points(small):
    small.write("vllm_overlay/demo/feature.toml", FEATURE)
    small.write("vllm_overlay/other/logic.py", "")
    files = small.shipped()
    assert required(files["info/METADATA"]) == requirements(*REQUIRES, "mine>=3")
    (groups := configparser.ConfigParser()).optionxform = str
    groups.read_string(files["info/entry_points.txt"].decode())
    assert [*groups["console_scripts"]] == ["vllm", "vllm-graft", "my-tool"]
    assert {**groups["vllm.general_plugins"]} == {"Mine": "vllm_overlay.demo.plugin:register"}
    without = small.shipped("--only", "other")
    assert b"mine" not in without["info/METADATA"]
    assert b"demo" not in without["info/entry_points.txt"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("dependencies", "requires", "has the key 'requires'"),
        ('["mine >= 3", "torch==2"]', '"mine"', "as a list"),
        ("mine >= 3", "mine 3", "holds 'mine 3'"),
        ('"vllm.general_plugins"', "vllm.general_plugins", "needs quotes"),
        ("tool:main", "tool", "module:function"),
        ("my-tool", "vllm", "declares vllm in console_scripts"),
        ("[scripts]", "[scripts", "not valid TOML"),
    ],
)
def test_a_bad_declaration_is_refused(old, new, words):
    overlay = {"vllm_overlay/demo/feature.toml": FEATURE.replace(old, new).encode()}
    with pytest.raises(GraftError, match=rf"feature\.toml.*{words}"):
        MetadataEdits.declared_in(overlay).edit_entry_points("[console_scripts]\nvllm = a:b\n")


def test_every_requirement_of_the_real_wheel_can_be_moved():
    pins, downloads = Project().pins(), Downloads.from_environment()
    with zipfile.ZipFile(downloads.fetch(pins.wheel(platform.machine()))) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
        metadata = wheel.read(name)
    ours = requirements_of(metadata.decode())
    assert requirements(*map(str, ours)) == required(metadata)

    stock = read_touched(downloads.fetch(pins.sdist()), [])
    emptied = {path: Change(file, SourceFile(b"mine\n")) for path, file in stock.items()}
    edited = MetadataEdits().with_requirements(stock, emptied).edit_requirements(metadata.decode())
    extras = {each for each in required(metadata) if "extra ==" in str(each.marker)}
    assert required(edited.encode()) == extras | {Reference("mine")}
    assert edited.partition("\n\n")[2] == metadata.decode().partition("\n\n")[2]


@pytest.mark.parametrize(
    "line",
    [
        "a ~= 1.2.post1",
        "a==1.0+cu129",
        "a!=1.*,>=1.0rc1",
        "a[x] @ https://example.com/a.whl ; os_name == 'posix'",
        "a; (os_name == 'nt' or 'arm' in platform_machine) and python_version < '4'",
    ],
)
def test_a_requirement_keeps_its_meaning(line):
    assert Reference(str(Requirement.parse(line))) == Reference(line)
