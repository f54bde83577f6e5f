"""Checkout and export, on a small upstream."""

import zipfile
from pathlib import Path

import pytest

from support.projects import CORE_DIFF, HEADER, NUMBERS, git, snapshot

MESSAGE = "demo: Change the other\n\nIt is needed.\n\nUpstream-Status: Pending"


@pytest.fixture
def tree(small):
    return Path(small.graft("checkout"))


def commit(tree, path="vllm/other.py", message=MESSAGE):
    (tree / path).write_text("other = 2\n")
    git(tree, "add", path)
    git(tree, "commit", "--quiet", "--message", message)


def test_an_amended_commit_and_a_new_one_reach_the_wheel(small, tree):
    (tree / "vllm/core.py").write_text(NUMBERS.replace("= 9", "= 'amended'"))
    git(tree, "commit", "--quiet", "--all", "--amend", "--no-edit")
    commit(tree)
    small.graft("export")
    series = (small.root / "patches/series").read_text()
    assert series == "# The top.\ndemo/core.patch\ndemo/change-the-other.patch\n"
    wheel = zipfile.ZipFile(small.build())
    assert b"amended" in wheel.read("vllm/core.py")
    assert wheel.read("vllm/other.py") == b"other = 2\n"
    small.graft("checkout")
    assert git(tree, "rev-list", "--count", "HEAD") == "3"


def test_a_dropped_commit_removes_its_patch(small, tree):
    git(tree, "reset", "--quiet", "--hard", "HEAD^")
    assert "not exported" in small.error_of("checkout")
    assert "removed patches/demo/core.patch" in small.run("scripts/graft", "export").stderr
    assert set(snapshot(small.root / "patches")) == {"series", "upstream.sha256"}


@pytest.mark.parametrize("place", [["--detach"], ["--create", "look"]], ids=["detached", "branch"])
def test_export_from_an_earlier_commit_is_refused(small, tree, place):
    before = small.inputs()
    git(tree, "switch", "--quiet", *place, "HEAD^")
    for options in ([], ["--force"]):
        assert "would delete patches/demo/core.patch" in small.error_of("export", *options)
    assert small.inputs() == before
    small.graft("checkout")


def test_work_that_was_exported_from_another_branch_does_not_hold_up_checkout(small, tree):
    git(tree, "switch", "--quiet", "--create", "side")
    commit(tree)
    small.graft("export")
    small.graft("checkout")
    assert (tree / "vllm/other.py").read_text() == "other = 2\n"


def test_export_overwrites_no_file_outside_the_series(small, tree):
    small.write("patches/README", "mine")
    commit(tree, message=f"{MESSAGE}\nGraft-Patch: README")
    assert "patches/README exists" in small.error_of("export")
    assert (small.root / "patches/README").read_text() == "mine"


def test_squashed_commits_keep_the_first_name(small, tree):
    first = git(tree, "log", "-1", "--format=%B")
    prose = "Its line\nGraft-Patch: is a trailer only\nin a block\nof trailers,\nunlike here."
    git(tree, "commit", "--amend", "-qm", f"{first}\n\n{prose}\n\n{MESSAGE}\nGraft-Patch: b.patch")
    small.graft("export")
    text = (small.root / "patches/demo/core.patch").read_text()
    assert text.count("Graft-Patch") == 1
    assert prose in text


def test_a_patch_in_another_form_keeps_its_bytes(small):
    small.write("patches/demo/core.patch", "Index: x\n=====\n" + CORE_DIFF.split("\n", 1)[1])
    small.write("patches/series", "# Why.\n\ndemo/core.patch -p1  # Here.")
    before = snapshot(small.root / "patches")
    small.graft("checkout")
    small.graft("export")
    assert snapshot(small.root / "patches") == before


@pytest.mark.parametrize("work", ["edit", "new file", "commit", "detached commit", "left behind"])
def test_checkout_keeps_unexported_work(small, tree, work):
    if work == "detached commit":
        git(tree, "checkout", "--quiet", "--detach")
    if work in ("edit", "new file"):
        (tree / ("vllm/other.py" if work == "edit" else "vllm/new.py")).write_text("work\n")
    else:
        commit(tree)
    if work == "left behind":
        git(tree, "checkout", "--quiet", "-b", "side", "HEAD^")
    before = snapshot(tree), git(tree, "rev-parse", "HEAD", "graft")
    assert str(tree) in small.error_of("checkout")
    assert (snapshot(tree), git(tree, "rev-parse", "HEAD", "graft")) == before


def test_checkout_keeps_stashes_and_branches(small, tree):
    commit(tree)
    git(tree, "branch", "mine")
    (tree / "vllm/core.py").write_text("stashed\n")
    git(tree, "stash", "--quiet")
    small.graft("checkout")
    assert (tree / "vllm/other.py").read_text() == "other = 1\n"
    assert git(tree, "show", "mine:vllm/other.py") == "other = 2"
    assert git(tree, "show", "stash:vllm/core.py") == "stashed"


def test_checkout_leaves_a_foreign_folder_alone(small):
    small.write("upstream/notes.txt", "mine")
    assert "not a Graft tree" in small.error_of("checkout")
    assert "not a Graft tree" in small.error_of("export")
    assert snapshot(small.root / "upstream") == {"notes.txt": b"mine"}


def test_export_does_not_undo_a_change_to_patches(small, tree):
    small.write("patches/demo/core.patch", HEADER + CORE_DIFF.replace("patched", "pulled"))
    assert "has changed since" in small.error_of("export")
    small.graft("export", "--force")
    assert (small.root / "patches/demo/core.patch").read_text() == HEADER + CORE_DIFF


@pytest.mark.parametrize(
    ("path", "message", "words"),
    [
        ("vllm/other.py", "demo: Bare", "why it exists"),
        ("vllm/other.py", MESSAGE.replace("Pending", "Maybe"), "upstream status"),
        ("vllm/other.py", "fixup! demo: Change a line", "autosquash"),
        ("vllm/other.py", MESSAGE + "\nGraft-Patch: demo/core.patch", "two commits"),
        ("vllm/other.py", MESSAGE + "\nGraft-Patch: ../x.patch", "../x.patch"),
        ("vllm/_version.py", MESSAGE, "writes from VERSION"),
    ],
)
def test_export_refuses_a_bad_commit_and_writes_nothing(small, tree, path, message, words):
    before = snapshot(small.root / "patches")
    commit(tree, path, message)
    assert words in small.error_of("export")
    assert snapshot(small.root / "patches") == before
