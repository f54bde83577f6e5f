"""Carrying the series to another release: each outcome, on small trees."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.projects import (
    CORE_DIFF,
    HEADER,
    NUMBERS,
    SOURCE,
    Checkout,
    git,
    new_file_diff,
    one_line_diff,
    snapshot,
)

INIT = "from ._version import __version__"
CONFLICT = {"vllm/core.py": "top = 0\n" + NUMBERS.replace("= 5\n", "= 'theirs'\n")}
RESOLVED = "top = 0\n" + NUMBERS.replace("= 5\n", "= 'both'\n")


def statuses(report):
    return [patch["status"] for patch in report["patches"]]


def shipped(checkout, path, *options):
    return zipfile.ZipFile(checkout.build(*options)).read(path).decode()


@pytest.fixture
def stopped(small):
    """The tree of a rebase that waits at a conflict, with one more patch to go."""
    small.add_patch("demo/other.patch", one_line_diff("vllm/other.py", "other = 1", "other = 2"))
    small.publish("1.1.0", CONFLICT)
    before = small.inputs()
    report = small.report("rebase", "1.1.0")
    assert (report["exit"], statuses(report)) == (3, ["conflicting"])
    assert small.inputs() == before
    return small.root / "upstream"


@pytest.mark.parametrize(
    ("changes", "status", "path"),
    [
        ({"vllm/core.py": "top = 0\n" + NUMBERS}, "clean", "vllm/core.py"),
        ({"vllm/core.py": NUMBERS.replace("= 2\n", "= -2\n")}, "merged", "vllm/core.py"),
        (
            {"vllm/core.py": None, "vllm/new/heart.py": NUMBERS + "a = 1\n"},
            "merged",
            "vllm/new/heart.py",
        ),
    ],
    ids=["moved lines", "changed context", "renamed file"],
)
def test_a_patch_is_carried(small, changes, status, path):
    pins = small.publish("1.1.0", changes)
    dry, real = small.report("rebase", "1.1.0", "--dry-run"), small.report("rebase", "1.1.0")
    assert dry == real
    assert (real["exit"], statuses(real)) == (0, [status])
    assert real["patches"][0]["renamed"] == ([["vllm/core.py", path]] if "new" in path else [])
    assert (small.root / "VERSION").read_text() == "1.1.0+graft.1\n"
    written = (small.root / "patches/upstream.sha256").read_text()
    assert sorted(written.splitlines()) == sorted(pins.splitlines())
    assert (small.root / "patches/demo/core.patch").read_text().startswith(HEADER)
    assert shipped(small, path) == changes[path].replace("= 5\n", "= 'patched'\n")
    # The tree is left as checkout would leave it.
    before = small.inputs()
    small.graft("export")
    small.graft("checkout")
    assert small.inputs() == before


def test_there_and_back_again_gives_the_same_bytes(small):
    small.publish("0.9.0", {"vllm/core.py": "top = 0\n" + NUMBERS.replace("= 2\n", "= -2\n")})
    before = snapshot(small.root / "patches/demo")
    small.graft("rebase", "v0.9.0")
    assert snapshot(small.root / "patches/demo") != before
    small.graft("rebase", "latest")
    assert snapshot(small.root / "patches/demo") == before


def test_a_patch_that_is_already_upstream_leaves_the_series(small):
    small.publish("1.1.0", {"vllm/core.py": NUMBERS.replace("= 5\n", "= 'patched'\n")})
    assert "already upstream  demo/core.patch" in small.graft("rebase", "1.1.0")
    assert set(snapshot(small.root / "patches")) == {"series", "upstream.sha256"}
    assert (small.root / "patches/series").read_text() == "# The top.\n"


def test_a_dry_run_reports_every_patch_and_changes_nothing(small):
    small.add_patch("demo/other.patch", one_line_diff("vllm/other.py", "other = 1"))
    small.add_patch(
        "demo/init.patch",
        one_line_diff("vllm/__init__.py", INIT, "pass"),
    )
    small.publish("1.1.0", CONFLICT | {"vllm/other.py": None})
    small.environment["PYTHONDONTWRITEBYTECODE"] = "1"
    before = snapshot(small.root)
    report = small.report("rebase", "1.1.0", "--dry-run")
    assert (report["exit"], report["needs_work"]) == (3, True)
    assert statuses(report) == ["conflicting", "conflicting", "clean"]
    assert [patch["conflicts"] for patch in report["patches"]] == [
        [{"path": "vllm/core.py", "lines": [[6, 6]]}],
        [{"path": "vllm/other.py", "lines": []}],
        [],
    ]
    assert "vllm/core.py:6" in small.run("scripts/graft", "rebase", "1.1.0", "--dry-run").stdout
    assert snapshot(small.root) == before


@pytest.mark.parametrize(
    "habit", [[], ["add", "."], ["commit", "-qam", "Mine"], ["commit", "-qa", "--no-edit"]], ids=str
)
def test_a_conflict_is_resolved_in_the_tree(small, stopped, habit):
    assert "core.py:6 still has a conflict marker" in small.error_of("rebase", "--continue")
    (stopped / "vllm/core.py").write_text(RESOLVED)
    if habit:
        git(stopped, *habit)
    assert statuses(small.report("rebase", "--continue")) == ["resolved", "clean"]
    assert shipped(small, "vllm/core.py") == RESOLVED
    assert (small.root / "patches/demo/core.patch").read_text().startswith(HEADER)


OTHER_WORK = "Add mine\n\nI need it.\n\nUpstream-Status: Pending"


@pytest.mark.parametrize("resolution", ["committed", "not committed"])
def test_other_work_at_a_conflict_keeps_its_commit(small, stopped, resolution):
    (stopped / "vllm/core.py").write_text(RESOLVED)
    git(stopped, *(["commit", "-qam", "Resolve"] if resolution == "committed" else ["add", "."]))
    (stopped / "vllm/mine.py").write_text("mine = 1\n")
    git(stopped, "add", "vllm/mine.py")
    git(stopped, "commit", "-qm", "Add mine", "vllm/mine.py")
    error = small.error_of("rebase", "--continue")
    assert git(stopped, "log", "-1", "--format=%h Add mine") in error
    # As it advises.
    git(stopped, "branch", "mine", "HEAD")
    drop = "sequence.editor=sed -i '/Add mine/s/^pick/drop/'"
    git(stopped, "-c", drop, *re.search(r"git (rebase -i --autostash \w+)", error)[1].split())
    small.graft("rebase", "--continue")
    git(stopped, "cherry-pick", "mine")
    git(stopped, "commit", "--amend", "-qm", OTHER_WORK)
    small.graft("export")
    assert "mine" not in (small.root / "patches/demo/core.patch").read_text()
    files = small.shipped()
    assert (files["vllm/core.py"], files["vllm/mine.py"]) == (RESOLVED.encode(), b"mine = 1\n")


def test_a_resolution_with_a_description_of_its_own_is_folded_only_on_request(small, stopped):
    (stopped / "vllm/core.py").write_text(RESOLVED)
    git(stopped, "commit", "-qam", OTHER_WORK)
    advice = re.search(r"git (reset --soft \w+)", small.error_of("rebase", "--continue"))
    git(stopped, *advice[1].split())
    small.graft("rebase", "--continue")
    assert shipped(small, "vllm/core.py") == RESOLVED


def test_comments_outlast_a_rebase(small):
    for feature in ("demo", "easy"):
        small.write(f"vllm_overlay/{feature}/logic.py", "")
    for name in "abc":
        small.write(f"patches/{name}.patch", new_file_diff(f"vllm/{name}.txt"))
    series = "demo/core.patch\n# Why a.\n{0}a.patch\n{0}b.patch  # Why b.\n"
    small.write("patches/series", series.format("") + "c.patch\n")
    small.write("VERSION", "1.0.0+graft.1  # Audited.\n")
    small.publish("1.1.0", {f"vllm/{name}.txt": "new\n" for name in "abc"})
    small.graft("rebase", "1.1.0", "--only", "easy")
    assert (small.root / "patches/series").read_text() == series.format("# ")
    assert (small.root / "VERSION").read_text() == "# Audited.\n1.1.0+graft.1\n"
    behind = small.root / "patches/left-behind"
    behind.write_text(behind.read_text().removesuffix("\n") + "  # Ask Kim.\n")
    small.graft("rebase", "--from", "1.0.0")
    assert behind.read_text().endswith("]\n# Ask Kim.\n")
    assert small.report("status")["left_behind"] == {}


def test_a_resolution_must_be_python_and_whole(small, stopped):
    (stopped / "vllm/core.py").write_text("def (\n")
    assert "no longer valid Python" in small.error_of("rebase", "--continue")
    (stopped / "vllm/core.py").write_text(RESOLVED)
    (stopped / "vllm/helper.py").write_text("helper = 1\n")
    assert "helper.py is new" in small.error_of("rebase", "--continue")
    git(stopped, "add", "vllm/helper.py")
    small.graft("rebase", "--continue")
    assert shipped(small, "vllm/helper.py") == "helper = 1\n"


def test_taking_upstreams_side_drops_the_patch(small, stopped):
    git(stopped, "checkout", "--ours", "vllm/core.py")
    report = small.report("rebase", "--continue")
    assert (report["exit"], statuses(report)) == (3, ["dropped", "clean"])
    assert [(f["kind"], f["diff"]) for f in report["findings"]] == [
        ("lost-line", ["-line_5 = 'patched'"])
    ]
    small.graft("rebase", "--continue")
    assert not (small.root / "patches/demo/core.patch").exists()


def test_a_hooked_line_is_found_where_upstream_has_moved_it(tmp_path):
    line = "assert attn.backend.get_name() in ('FLASH_ATTN', 'FLASHINFER')"
    small = Checkout.small(tmp_path, source := SOURCE | {"vllm/other.py": f"{line}\n"})
    small.add_patch("demo/name.patch", one_line_diff("vllm/other.py", line, "assert 'ours'"))
    moved = "def check(a):\n    assert a.backend.get_name() in ('FLASH_ATTN', 'FLASHINFER')\n"
    files = {"vllm/other.py": "check(attn)\n", "vllm/ops.py": moved, "vllm/xpu/ops.py": moved}
    small.publish("1.1.0", files, source)
    small.publish("1.2.0", {"vllm/copy.py": f"{line}\n"}, source)
    for release, place in ("1.1.0", "vllm/ops.py:2"), ("1.2.0", "vllm/copy.py:1"):
        (finding,) = small.report("rebase", release, "--dry-run")["findings"]
        assert (finding["kind"], finding["name"]) == ("moved-line", "demo/name.patch")
        assert [f"{at['path']}:{at['line']}" for at in finding["places"]] == [place]

    # Once the hook has gone along, nothing is left to say.
    small.report("rebase", "1.1.0")
    small.write("upstream/vllm/other.py", files["vllm/other.py"])
    small.write("upstream/vllm/ops.py", "def check(a):\n    assert 'ours'\n")
    assert small.report("rebase", "--continue")["findings"] == []


def test_changed_requirements_torch_and_cuda_are_named(tmp_path):
    def needs(torch, cuda, other):
        return {
            "requirements/cuda.txt": f"-r common.txt\ntorch=={torch}  # Pinned.\n",
            "requirements/common.txt": f"numpy\n{other}\n",
            "vllm/envs.py": f'VLLM_MAIN_CUDA_VERSION: str = "{cuda}"\n',
        }

    small = Checkout.small(tmp_path, SOURCE | needs("2.1", "13.0", "orjson"))
    small.publish("1.1.0", needs("2.1", "13.2", "ujson"))
    small.publish("1.2.0", needs("2.2", "13.0", "orjson"))
    cuda, packages = small.report("rebase", "1.1.0", "--dry-run")["findings"]
    assert cuda["name"] == "CUDA" and "from 13.0 to 13.2" in cuda["detail"]
    assert packages["diff"] == ["-orjson", "+ujson"] and "unchanged: torch" in packages["detail"]
    assert small.report("rebase", "1.2.0", "--dry-run")["findings"][0]["name"] == "torch"


def test_a_break_in_the_tests_stops_the_rebase(small):
    small.write("harness/engine.py", "from vllm.other import other\n")
    small.publish("1.1.0", {"vllm/other.py": ""})
    (finding,) = (report := small.report("rebase", "1.1.0"))["findings"]
    assert (report["exit"], finding["places"][0]["path"]) == (3, "harness/engine.py")


def test_continuing_reads_neither_archive_again(small):
    small.write("vllm_overlay/logic.py", "from vllm.other import other\n")
    small.publish("1.1.0", CONFLICT | {"vllm/other.py": ""})
    small.report("rebase", "1.1.0")
    for archive in (small.root.parent / "releases").glob("*.tar.gz"):
        archive.unlink()
    small.write("upstream/vllm/core.py", RESOLVED)
    assert small.report("rebase", "--continue")["findings"][0]["name"] == "vllm.other.other"
    small.graft("rebase", "--abort")
    assert not (small.root / "upstream/.git/graft-parsed").exists()


def test_a_deleted_file_does_not_come_back_unasked(small):
    small.publish("1.1.0", {"vllm/core.py": None})
    small.report("rebase", "1.1.0")
    assert "git rm" in small.error_of("rebase", "--continue")
    git(small.root / "upstream", "rm", "--quiet", "vllm/core.py")
    (small.root / "upstream/vllm/other.py").write_text("other = 'patched'\n")
    small.graft("rebase", "--continue")
    assert shipped(small, "vllm/other.py") == "other = 'patched'\n"


def test_a_resolution_is_remembered_for_the_same_conflict_only(small):
    small.add_patch("demo/other.patch", one_line_diff("vllm/other.py", "other = 1", "other = 2"))
    small.publish("1.1.0", CONFLICT | {"vllm/other.py": "other = 3\n"})
    small.publish("1.1.1", CONFLICT)
    small.publish("1.2.0", {"vllm/core.py": NUMBERS.replace("= 5\n", "= 'else'\n")})
    small.report("rebase", "1.1.0")
    (small.root / "upstream/vllm/core.py").write_text(RESOLVED)
    assert statuses(small.report("rebase", "--continue")) == ["resolved", "conflicting"]
    small.graft("rebase", "--abort")
    assert statuses(small.report("rebase", "1.2.0", "--dry-run"))[0] == "conflicting"
    assert statuses(small.report("rebase", "1.1.1", "--dry-run", "--fresh"))[0] == "conflicting"
    assert statuses(small.report("rebase", "1.1.1", "--dry-run"))[0] == "resolved"
    small.graft("rebase", "1.1.1")
    assert shipped(small, "vllm/core.py") == RESOLVED


def test_abort_leaves_everything_as_it_was(small):
    tree = small.root / "upstream"
    small.graft("checkout")
    small.publish("1.1.0", CONFLICT)
    before = small.inputs(), snapshot(tree), git(tree, "branch")
    small.report("rebase", "1.1.0")
    small.graft("rebase", "--abort")
    assert (small.inputs(), snapshot(tree), git(tree, "branch")) == before
    assert "no rebase is under way" in small.error_of("rebase", "--continue")


def test_other_commands_wait_for_the_rebase(small, stopped):
    for command in (["checkout"], ["export"], ["rebase", "1.1.0"]):
        assert "a rebase is under way" in small.error_of(*command)
    small.write("patches/demo/core.patch", HEADER + CORE_DIFF.replace("patched", "pulled"))
    assert "has changed since" in small.error_of("rebase", "--continue")


def test_a_rebase_keeps_unexported_work(small):
    small.graft("checkout")
    small.publish("1.1.0", {})
    small.write("upstream/vllm/other.py", "work\n")
    assert "uncommitted" in small.error_of("rebase", "1.1.0")
    assert (small.root / "upstream/vllm/other.py").read_text() == "work\n"


def test_a_break_stops_the_rebase_until_it_is_mended(small):
    small.write("vllm_overlay/logic.py", "from vllm.other import other\n")
    small.publish("1.1.0", {"vllm/other.py": None, "vllm/away.py": "other = 1\n"})
    before = small.inputs()
    for command in (["1.1.0"], ["--continue"]):
        report = small.report("rebase", *command)
        assert (report["exit"], statuses(report)) == (3, ["clean"])
        assert report["findings"][0]["moved_to"] == ["vllm.away.other"]
        assert small.inputs() == before
    small.write("vllm_overlay/logic.py", "from vllm.away import other\n")
    # A hook may be edited at this stop too.
    small.write("upstream/vllm/core.py", RESOLVED)
    assert "uncommitted" in small.error_of("rebase", "--continue")
    git(small.root / "upstream", "commit", "--quiet", "--all", "--amend", "--no-edit")
    small.graft("rebase", "--continue")
    assert shipped(small, "vllm/core.py") == RESOLVED


def test_force_finishes_and_check_still_finds_the_break(small):
    small.write("vllm_overlay/logic.py", "from vllm.other import other\n")
    small.publish("1.1.0", {"vllm/other.py": ""})
    small.report("rebase", "1.1.0")
    small.graft("rebase", "--continue", "--force")
    assert [finding["name"] for finding in small.report("check")["findings"]] == [
        "vllm.other.other"
    ]


def test_a_finding_to_review_stops_the_rebase_once(small):
    small.write("vllm_overlay/logic.py", "def f(thing):\n    return thing.line_20\n")
    small.publish("1.1.0", {"vllm/core.py": NUMBERS.replace("line_20", "last")})
    assert small.report("rebase", "1.1.0")["exit"] == 3
    assert small.report("rebase", "--continue")["exit"] == 0


def test_a_feature_is_left_behind_and_catches_up_later(small):
    for feature in ("demo", "easy"):
        small.write(f"vllm_overlay/{feature}/logic.py", "")
    small.add_patch("easy/hook.patch", one_line_diff("vllm/other.py", "other = 1", "other = 2"))
    small.add_patch("own.patch", new_file_diff("vllm/own.txt"))
    small.publish("1.1.0", CONFLICT | {"vllm/fresh.py": "edited = False\n"})
    series = (small.root / "patches/series").read_text()
    small.graft("rebase", "1.1.0", "--only", "easy")
    assert (small.root / "patches/demo/core.patch").read_text() == HEADER + CORE_DIFF
    assert small.build() == small.build("--only", "easy")
    assert "vllm_overlay/demo/logic.py" not in small.shipped()
    pip = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--quiet",
        "--no-deps",
        "--wheel-dir=../by-pip",
        ".",
    ]
    subprocess.run(pip, cwd=small.root, env=small.environment, check=True)
    assert os.listdir(small.root.parent / "by-pip") == [small.build().name]
    assert "leaving out demo" in small.run("build.sh").stderr
    assert "rebase --from 1.0.0 --only demo" in small.error_of("build", "--only", "demo")
    assert "demo is left behind on vLLM 1.0.0" in small.graft("status")
    # It stays where it was through an import and another rebase, and the others can be edited.
    (fix := small.root.parent / "fix.patch").write_text(new_file_diff("vllm/fix.txt"))
    series += f"local/{Path(small.graft('import', fix)).name}\n"
    small.publish("1.2.0", CONFLICT | {"vllm/fresh.py": "edited = False\n"})
    small.graft("rebase", "1.2.0")
    assert small.report("status")["left_behind"] == {"demo": "1.0.0"}
    assert "see scripts/graft status" in small.error_of("rebase", "--from", "1.1.0").lower()
    tree = Path(small.graft("checkout"))
    small.write("upstream/vllm/fresh.py", "edited = True\n")
    git(tree, "commit", "--quiet", "--all", "--amend", "--no-edit")
    small.graft("export")

    assert statuses(small.report("rebase", "--from", "1.0.0")) == ["conflicting"]
    (tree / "vllm/core.py").write_text(RESOLVED)
    small.graft("rebase", "--continue")
    assert shipped(small, "vllm/core.py") == RESOLVED
    assert shipped(small, "vllm/fresh.py") == "edited = True\n"
    assert (small.root / "patches/series").read_text() == series
    assert not (small.root / "patches/left-behind").exists()


def test_a_feature_that_builds_on_a_shared_patch_catches_up(small):
    for module in ("late/logic", "easy/logic"):
        small.write(f"vllm_overlay/{module}.py", "name = 1\n")
    small.write("vllm_overlay/cli/late.py", "def run():\n    from ..late.logic import name\n")
    # demo/ is no feature here, so its patch is shared. This one has its line as context.
    hunk = (
        "@@ -5,4 +5,4 @@\n line_5 = 'patched'\n line_6 = 6\n-line_7 = 7\n+line_7 = 0\n line_8 = 8\n"
    )
    small.add_patch("late/on-top.patch", f"{HEADER}--- a/vllm/core.py\n+++ b/vllm/core.py\n{hunk}")
    small.add_patch("easy/hook.patch", one_line_diff("vllm/other.py", "other = 1", "other = 2"))
    small.publish("1.1.0", CONFLICT)
    small.report("rebase", "1.1.0", "--only", "easy")
    small.write("upstream/vllm/core.py", RESOLVED)
    small.graft("rebase", "--continue")
    before = snapshot(small.root / "patches")
    dry = small.report("rebase", "--from", "1.0.0", "--dry-run")
    assert small.report("rebase", "--from", "1.0.0") == dry
    assert (dry["exit"], statuses(dry)) == (0, ["merged"])
    assert shipped(small, "vllm/core.py") == RESOLVED.replace("7 = 7", "7 = 0")
    small.graft("export")
    after = snapshot(small.root / "patches")
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    assert changed == {"late/on-top.patch", "left-behind", "left-behind.d/late"}
    assert (small.root / "upstream/vllm/other.py").read_text() == "other = 2\n"


def test_a_feature_that_was_left_behind_with_no_record_catches_up(small):
    for feature in ("demo", "easy"):
        small.write(f"vllm_overlay/{feature}/logic.py", "")
    small.publish("1.1.0", {"vllm/core.py": NUMBERS.replace("= 2\n", "= -2\n")})
    small.graft("rebase", "1.1.0", "--only", "easy")
    (small.root / "patches/left-behind").unlink()
    assert statuses(small.report("rebase", "--from", "1.0.0", "--only", "demo")) == ["merged"]
    assert "patched" in shipped(small, "vllm/core.py")


def test_abort_keeps_what_the_user_did_at_the_stop(small, stopped):
    (stopped / "vllm/core.py").write_text(RESOLVED)
    git(stopped, "commit", "-qam", "Mine")
    (stopped / "vllm/other.py").write_text("edited = 1\n")
    (stopped / "notes.txt").write_text("notes")
    assert "graft-kept-1" in small.run("scripts/graft", "rebase", "--abort").stderr
    assert git(stopped, "show", "graft-kept-1:vllm/other.py") == "edited = 1"
    assert git(stopped, "log", "-1", "--format=%s", "graft-kept-1^") == "Mine"
    assert (stopped / "notes.txt").read_text() == "notes"


def test_a_resolution_on_the_users_own_branch_leaves_that_branch(small, stopped):
    (stopped / "vllm/core.py").write_text(RESOLVED)
    git(stopped, "commit", "-qam", "Mine")
    git(stopped, "switch", "--quiet", "--create", "mine")
    small.graft("rebase", "--continue")
    assert git(stopped, "log", "-1", "--format=%s", "mine") == "Mine"
    assert shipped(small, "vllm/core.py") == RESOLVED


def test_a_conflict_in_compiled_code_or_requirements_needs_the_user(small):
    small.add_patch("kernel.patch", one_line_diff("csrc/kernel.cu", "kernel"))
    small.add_patch("pin.patch", one_line_diff("requirements/common.txt", "numpy", "numpy>=2"))
    small.publish("1.1.0", {"csrc/kernel.cu": "theirs\n", "requirements/common.txt": "numpy<2\n"})
    report = small.report("rebase", "1.1.0", "--dry-run")
    assert statuses(report) == ["clean", "conflicting", "conflicting"]


def test_the_repositorys_settings_and_its_owner_do_not_matter(small):
    tree = Path(small.graft("checkout"))
    settings = {"commit.gpgsign": "true", "gpg.program": "false", "log.showSignature": "true"}
    for key, value in (settings | {"i18n.logOutputEncoding": "UTF-16"}).items():
        git(tree, "config", key, value)
    small.write("upstream/.git/hooks/post-checkout", "#!/bin/sh\nexit 1\n")
    (tree / ".git/hooks/post-checkout").chmod(0o755)
    if os.geteuid() == 0:
        subprocess.run(["chown", "-R", "2000", small.root], check=True)
    small.publish("1.1.0", {"vllm/core.py": "top = 0\n" + NUMBERS})
    small.graft("rebase", "1.1.0")
    small.graft("export")
    assert (small.root / "patches/demo/core.patch").read_text().startswith(HEADER)


def test_a_conflict_outside_the_wheel_is_no_work(small):
    tests = one_line_diff("tests/test_core.py", "test").removeprefix(HEADER)
    small.write("patches/demo/core.patch", HEADER + CORE_DIFF + tests)
    small.publish("1.1.0", {"tests/test_core.py": "rewritten\n"})
    small.graft("rebase", "1.1.0")
    assert (small.root / "patches/demo/core.patch").read_text() == HEADER + CORE_DIFF


@pytest.mark.parametrize(
    ("release", "words"), [("7.0.0", "newest releases: 1.0.0"), ("next", "is not a release")]
)
def test_an_unknown_release_is_named(small, release, words):
    assert words in small.error_of("rebase", release)
