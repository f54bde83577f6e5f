"""While a command runs, the user edits a file, commits or runs another command."""

import errno
import itertools
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from graft_tool.errors import GraftError
from graft_tool.package.build import build_wheel
from graft_tool.project import Project
from graft_tool.rebase.merge import Merge
from graft_tool.rebase.rebase_range import RebaseRange
from graft_tool.rebase.steps import Rebase
from graft_tool.rebase.two_releases import Upgrade
from graft_tool.releases.catalog import Catalog
from graft_tool.releases.downloads import Downloads
from graft_tool.transaction import reading, replace_files
from graft_tool.worktree.importing import import_patches
from graft_tool.worktree.tree import Tree
from support.projects import NUMBERS, Checkout, git, new_file_diff, snapshot
from support.signals import ALL_STEPS, stopped_at

MESSAGE = "Do my work\n\nI need it.\n\nUpstream-Status: Pending"
MOVED = {"vllm/core.py": "top = 0\n" + NUMBERS}
THEIRS = {"vllm/core.py": NUMBERS.replace("= 5\n", "= 'theirs'\n")}


@pytest.fixture
def downloads(small, tmp_path, monkeypatch):
    """For a command in this process, which also needs the name check's libraries."""
    monkeypatch.syspath_prepend(small.environment["PYTHONPATH"])
    return Downloads(tmp_path / "cache", tmp_path / "releases")


def before(monkeypatch, owner, name, action, call=1):
    """The action happens just before that call of the function."""
    function, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*arguments, **options):
        if next(calls) == call:
            action()
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)


def commit_mine(tree):
    (tree / "vllm/mine.py").write_text("mine = 1\n")
    git(tree, "add", "vllm/mine.py")
    git(tree, "commit", "--quiet", "--message", MESSAGE)


def rebase(small, downloads, release):
    project = Project(small.root)
    rebase_range = RebaseRange(project.pins(), Catalog(downloads).pins(release, wheels=True), None)
    work = Rebase(project, Tree(project, small.root / "upstream"), downloads)
    return work.start(rebase_range, remembered=True)


def command_of(small, name):
    small.publish("1.1.0", MOVED)
    if name == "import":
        small.write("fix.patch", new_file_diff("vllm/fix.py"))
        return ["import", small.root / "fix.patch"]
    if name == "export":
        small.graft("checkout")
        commit_mine(small.root / "upstream")
        return ["export", "--force"]
    return [name, "1.1.0"]


def edit_at(small, command, step, path):
    """False if the command has fewer steps."""
    file, original = small.root / path, files_of(small)
    with stopped_at(small, step, *command, events=ALL_STEPS) as process:
        if not process.is_stopped:
            return False
        # As an editor saves: all of the text, whether or not the file is still there.
        edited = b"# My edit.\n" + (file.read_bytes() if file.exists() else original[path])
        file.write_bytes(edited)
        os.killpg(process.pid, signal.SIGCONT)  # Its runs of git were stopped too.
        said = process.communicate()[1]
    assert b"# My edit.\n" in file.read_bytes()
    if process.returncode:
        assert f"{path} changed while this command ran" in said
        assert files_of(small) == original | {path: edited}
    small.build()
    return True


def files_of(small):
    patches, version = small.inputs()
    return {f"patches/{name}": data for name, data in patches.items()} | {"VERSION": version}


@pytest.mark.parametrize("name", ["import", "rebase", "export", "pin"])
def test_an_edit_is_never_overwritten(small, name):
    assert edit_at(small, command_of(small, name), 1, "patches/demo/core.patch")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["import", "rebase", "export", "pin"])
def test_an_edit_at_any_step_is_never_overwritten(small, name):
    command = command_of(small, name)
    for path in files_of(small):
        for step in itertools.count(1):
            copy = shutil.copytree(small.root, small.root.with_name("copy"))
            has_step = edit_at(Checkout(copy, small.environment), command, step, path)
            shutil.rmtree(copy)
            if not has_step:
                assert step > 2
                break


@pytest.mark.parametrize("links", [True, False], ids=["", "no hard links"])
@pytest.mark.parametrize("name", ["changed", "deleted", "new"])
@pytest.mark.parametrize("function", ["rename", "link"])
def test_a_save_between_the_comparison_and_the_write_is_kept(
    tmp_path, monkeypatch, function, name, links
):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "no hard links")

    old = {"first": b"1", "changed": b"2", "deleted": b"3"}
    new = {"first": b"4", "changed": b"5", "deleted": None, "new": b"6"}
    if not links:
        monkeypatch.setattr(os, "link", refuse)
    for call in (1, 2, 3):
        (root := tmp_path / str(call)).mkdir()
        for each, data in old.items():
            (root / each).write_bytes(data)
        with monkeypatch.context() as patcher:
            before(patcher, os, function, lambda r=root: (r / name).write_bytes(b"mine"), call)
            try:
                replace_files(root, dict(old), new)
                expected = {each: data for each, data in new.items() if data}
            except GraftError:
                expected = old
        assert snapshot(root) == expected | {name: b"mine"}


def test_a_file_that_a_killed_command_had_moved_aside_comes_back(small):
    command, files = command_of(small, "pin"), small.inputs()
    with stopped_at(small, 2, *command, events="os.link") as process:
        assert process.is_stopped and not (small.root / "VERSION").exists()
    assert "the old files are back" in small.run("scripts/graft", "status").stderr
    assert small.inputs() == files


def test_of_two_imports_at_once_neither_loses_the_others_patch(small, downloads, monkeypatch):
    for name in "ab":
        small.write(name, new_file_diff(f"vllm/{name}.py").replace("a line", name))
    before(monkeypatch, Project, "write", lambda: small.graft("import", small.root / "b"))
    with pytest.raises(GraftError, match="patches/series changed while this command ran"):
        import_patches(Project(small.root), downloads, [small.root / "a"])
    small.graft("import", small.root / "a")
    assert {"vllm/a.py", "vllm/b.py"} <= {*small.shipped()}


def test_a_build_is_of_one_state_of_the_project(small, downloads, tmp_path, monkeypatch):
    wheel = small.build().read_bytes()
    before(monkeypatch, Project, "contents", lambda: small.graft(*command_of(small, "pin")))
    assert build_wheel(Project(small.root), downloads, tmp_path).read_bytes() == wheel
    assert small.inputs()[1] == b"1.1.0+graft.1\n"


def test_no_command_reads_while_another_writes(small):
    with ThreadPoolExecutor() as pool:
        with reading(small.root):
            version = pool.submit(Project(small.root).version)
            assert not wait([version], timeout=0.2).done
            small.write("VERSION", "1.0.0+graft.2\n")
        assert version.result().revision == 2


def test_a_refused_catch_up_is_not_taken_for_a_finished_one(small, downloads, monkeypatch):
    for feature in ("demo", "easy"):
        small.write(f"vllm_overlay/{feature}/logic.py", "")
    small.publish("1.1.0", MOVED)
    small.graft("rebase", "1.1.0", "--only", "easy")
    project, patch = Project(small.root), new_file_diff("vllm/x")
    rebase_range = RebaseRange.from_release(project, Catalog(downloads), "1.0.0", None)
    work = Rebase(project, Tree(project, small.root / "upstream"), downloads)
    before(monkeypatch, Project, "write", lambda: small.add_patch("x.patch", patch))
    with pytest.raises(GraftError, match="changed while this command ran"):
        work.start(rebase_range, remembered=True)
    assert "has changed since the rebase began" in small.error_of("rebase", "--continue")


@pytest.mark.parametrize("name", ["export", "rebase"])
def test_a_commit_is_not_taken_for_an_exported_one(small, downloads, monkeypatch, name):
    tree = Tree(Project(small.root), small.root / "upstream")
    if name == "export":
        tree.checkout(downloads)
        before(monkeypatch, Tree, "_require_whole_series", lambda: commit_mine(tree.folder))
        tree.export()
    else:
        small.publish("1.1.0", MOVED)
        before(monkeypatch, Upgrade, "findings", lambda: commit_mine(tree.folder))
        rebase(small, downloads, "1.1.0")
    assert "not exported" in small.error_of("checkout")
    small.graft("export")
    assert "vllm/mine.py" in small.shipped()


def test_an_edit_in_the_tree_outlasts_the_merges(small, downloads, monkeypatch):
    tree, other = small.root / "upstream", small.root / "upstream/vllm/other.py"
    small.publish("1.1.0", THEIRS)
    before(monkeypatch, Merge, "attempt", lambda: other.write_text("first = 1\n"))
    assert rebase(small, downloads, "1.1.0").needs_work
    small.graft("rebase", "--abort")
    assert git(tree, "show", "graft-kept-1:vllm/other.py") == "first = 1"

    # Then with a resolution that is remembered.
    rebase(small, downloads, "1.1.0")
    small.write("upstream/vllm/core.py", NUMBERS.replace("= 5\n", "= 'both'\n"))
    small.write("vllm_overlay/logic.py", "from vllm.other import nothing\n")
    assert small.report("rebase", "--continue")["exit"] == 3
    small.graft("rebase", "--abort")
    before(monkeypatch, Merge, "attempt", lambda: other.write_text("second = 1\n"))
    with pytest.raises(GraftError, match="uncommitted changes"):
        rebase(small, downloads, "1.1.0")
    assert other.read_text() == "second = 1\n"
