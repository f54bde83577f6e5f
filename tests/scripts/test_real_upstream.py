"""Our series and overlay, on upstream's real files."""

import csv
import filecmp
import io
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pytest
from packaging.version import Version

from graft_tool.errors import GraftError
from graft_tool.package.manifest import MANIFEST
from graft_tool.project import Project
from graft_tool.releases.catalog import Catalog
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.sdist import read_sdist
from graft_tool.series.applying import apply_series, touched_by
from graft_tool.series.areas import in_wheel
from graft_tool.status import LINE_BUDGET
from support.projects import Checkout, git, record_hash, snapshot
from support.sites import lay_out


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    yield Checkout.real(folder / "graft")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def wheel(checkout):
    return checkout.build()


@pytest.fixture(scope="module")
def tree(checkout):
    return Path(checkout.graft("checkout"))


def without_version(name):
    return "dist-info/" + name.split(".dist-info/")[1] if ".dist-info/" in name else name


def test_the_wheel_is_the_official_one_plus_ours(wheel):
    project = Project()
    official = Downloads.from_environment().fetch(project.pins().wheel(platform.machine()))
    stock, ours = (
        {without_version(member.filename): member for member in zipfile.ZipFile(path).infolist()}
        for path in (official, wheel)
    )
    assert set(ours) == set(stock) | {*project.contents().overlay, MANIFEST}
    assert all(ours[name].external_attr == member.external_attr for name, member in stock.items())
    changed = {name for name, member in stock.items() if ours[name].CRC != member.CRC}
    stamped = {"vllm/_version.py"} | {
        f"dist-info/{n}" for n in ("METADATA", "RECORD", "entry_points.txt", "top_level.txt")
    }
    assert changed == stamped | set(filter(in_wheel, touched_by(project.contents().patches)))


def test_the_record_is_valid(wheel):
    archive = zipfile.ZipFile(wheel)
    record = archive.namelist()[-1]
    rows = list(csv.reader(io.StringIO(archive.read(record).decode())))
    assert [row[0] for row in rows] == archive.namelist()
    for name, digest, size in rows[:-1]:
        data = archive.read(name)
        assert (digest, size) == (record_hash(data), str(len(data))), name


def test_the_installed_vllm_is_this_build(wheel):
    import vllm

    import vllm_overlay

    assert vllm.__version__ == metadata.version("vllm") == wheel.name.split("-")[1]
    assert Path(vllm_overlay.__file__).parents[1] == Path(vllm.__file__).parents[1]


@pytest.mark.slow
def test_pip_builds_the_same_bytes_from_a_git_url_and_installs_them(checkout, wheel):
    git(checkout.root, "init", "--quiet")
    git(checkout.root, "add", ".")
    git(checkout.root, "commit", "--quiet", "--message=All")
    out = checkout.root.parent / "pip"
    pip = [sys.executable, "-m", "pip", "--quiet", "--no-cache-dir"]
    url = f"git+{checkout.root.as_uri()}"
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", out, url], check=True)
    assert filecmp.cmp(out / wheel.name, wheel, shallow=False)
    subprocess.run([*pip, "install", "--no-deps", "--no-compile", "-t", out, wheel], check=True)
    assert os.access(out / "vllm/vllm-rs", os.X_OK)
    assert (out / "vllm_overlay/__init__.py").exists()


def test_checkout_then_export_changes_nothing(checkout, tree):
    patches = Project().contents().patches
    subjects = git(tree, "log", "--reverse", "--format=%s").splitlines()[1:]
    assert subjects == [patch.description.splitlines()[0] for patch in patches]
    before = snapshot(checkout.root / "patches")
    for patch in patches:
        (checkout.root / "patches" / patch.name).unlink()
    checkout.graft("export", "--force")
    assert snapshot(checkout.root / "patches") == before


@pytest.mark.skipif(not shutil.which("quilt"), reason="needs quilt")
def test_quilt_gives_the_same_tree(checkout, tree):
    folder = checkout.root.parent / "quilt"
    folder.mkdir()
    sdist = Downloads.from_environment().fetch(Project().pins().sdist())
    subprocess.run(["tar", "-xf", sdist, "--strip-components=1"], cwd=folder, check=True)
    if Project().contents().patches:
        environment = os.environ | {"QUILT_PATCHES": str(checkout.root / "patches")}
        quilt = ["quilt", "--quiltrc=-", "push", "-a", "--fuzz=0"]
        subprocess.run(quilt, cwd=folder, env=environment, check=True)
    by_quilt, by_git = snapshot(folder), snapshot(tree)
    assert [path for path in by_quilt | by_git if by_quilt.get(path) != by_git.get(path)] == []


def test_the_series_is_sound_and_within_its_budget(checkout):
    assert checkout.report("check") == {"faults": [], "findings": [], "exit": 0}
    counted = [patch for patch in checkout.report("status")["patches"] if patch["in_budget"]]
    assert 0 < sum(patch["added"] for patch in counted) < LINE_BUDGET


def import_alone(checkout, site, feature):
    """Build one feature, import all that it ships, and return the version that vLLM then has."""
    wheel = checkout.build("--only", feature, "--out", site)
    lay_out(wheel, site)
    wheel.unlink()
    folders = {path.name for path in (site / "vllm_overlay").iterdir() if path.is_dir()}
    assert folders == {feature, "common", "cli"}
    assert json.loads((site / MANIFEST).read_text())["features"] == [feature]
    contents = Project().contents([feature])
    # The patched modules first, as a server reaches ours through them.
    paths = [*sorted(filter(in_wheel, touched_by(contents.patches))), *contents.overlay]
    # Only the process of `plan` can import its dry run without a driver.
    paths = [path for path in paths if "/dry_run/" not in path]
    modules = [path[:-3].replace("/", ".") for path in paths if re.search(r"(?<!__)\.py$", path)]
    script = f"import gc; gc.disable(); import {', '.join(modules)}, vllm; print(vllm.__version__)"
    output = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=site, text=True)
    assert output.split()[-1] == wheel.name.split("-")[1]
    return output.split()[-1]


@pytest.mark.slow
def test_each_feature_builds_and_imports_alone(checkout, wheel, tmp_path):
    features = Project().contents().features
    with ThreadPoolExecutor() as pool:
        versions = set(
            pool.map(lambda name: import_alone(checkout, tmp_path / name, name), features)
        )
    assert len(versions) == len(features)
    assert (wheel.name.split("-")[1] in versions) == (len(features) == 1)


@pytest.mark.slow
def test_a_dry_run_to_the_release_before(tmp_path):
    project, downloads = Project(), Downloads.from_environment()
    catalog, pins = Catalog(downloads), project.pins()
    releases = catalog.finals()
    earlier = [release for release in releases if Version(release) < Version(pins.release)]
    if not earlier:
        pytest.skip("offline, with no earlier release")
    pinned, target = (
        dict(read_sdist(downloads.fetch(release.sdist())))
        for release in (pins, catalog.pins(earlier[-1], wheels=False))
    )
    # Whatever the features use, this import is sure to break.
    new = min(
        p for p in pinned.keys() - target.keys() if re.fullmatch(r"vllm/v1/\w+/[a-z]\w+\.py", p)
    )
    module = new.removesuffix(".py").replace("/", ".")
    checkout = Checkout.real(tmp_path / "graft")
    checkout.write("vllm_overlay/canary.py", f"import {module}\n")
    before = checkout.inputs()

    report = checkout.report("rebase", earlier[-1], "--dry-run")
    assert report["exit"] == 3
    assert module in [finding["name"] for finding in report["findings"] if finding["breaks"]]
    assert checkout.inputs() == before
    # A patch that alone changes its files is clean exactly if it applies as it is.
    patches = project.contents().patches
    for patch, outcome in zip(patches, report["patches"], strict=True):
        assert bool(outcome["conflicts"]) == (outcome["status"] == "conflicting")
        if not touched_by([other for other in patches if other != patch]) & set(patch.paths):
            assert applies(patch, target) == (outcome["status"] == "clean"), patch.name


@pytest.mark.slow
def test_the_dry_run_from_0_35_to_0_36_names_what_that_upgrade_broke(tmp_path):
    """It needs the commit of the last release for 0.35.0, and so a clone with history."""
    checkout = Checkout.real(tmp_path / "graft")
    for folder in ("patches", "vllm_overlay"):
        shutil.rmtree(checkout.root / folder)
    paths = ("VERSION", "patches", "vllm_overlay", "tests", "harness", "benchmarks")
    archive = subprocess.check_output(["git", "archive", "f35a295", *paths], cwd=Project().root)
    subprocess.run(["tar", "-x"], input=archive, cwd=checkout.root, check=True)

    findings = checkout.report("rebase", "0.36.0", "--dry-run")["findings"]
    assert {(finding["kind"], finding["name"].rpartition(".")[2]) for finding in findings} >= {
        ("new-field", "mamba_prefill_checkpoints"),
        ("field", "cudagraph_mode"),
        ("moved-line", "patch"),
        ("gone", "get_kv_cache_configs"),
        ("obsolete", "_pending_l1_scales"),
        ("requirements", "txt"),
    }
    assert len(findings) < 30


def applies(patch, stock):
    with suppress(GraftError):
        apply_series(stock, [patch])
        return True
    return False
