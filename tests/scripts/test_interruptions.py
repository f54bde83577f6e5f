"""A command is stopped at a step, the user works on in the tree, and then does as the tool says."""

import itertools
import re
import shutil
import signal
import subprocess

import pytest

from support.projects import CORE_DIFF, HEADER, NUMBERS, Checkout, git, new_file_diff, one_line_diff
from support.signals import ALL_STEPS, WRITES, signalled

MESSAGE = "Do my work\n\nI need it.\n\nUpstream-Status: Pending"
THEIRS = "top = 0\n" + NUMBERS.replace("= 5\n", "= 'theirs'\n")
RESOLVED = THEIRS.replace("theirs", "patched")


class User:
    def __init__(self, checkout):
        self.checkout, self.tree, self.work = checkout, checkout.root / "upstream", []

    def git(self, *arguments):
        """Fails where a killed git has left the tree locked or half made."""
        try:
            return git(self.tree, f"--git-dir={self.tree}/.git", *arguments)
        except subprocess.CalledProcessError:
            return None

    def write(self, path, mark):
        (self.tree / path).parent.mkdir(parents=True, exist_ok=True)
        with (self.tree / path).open("a") as file:
            file.write(f"# {mark}\n")
        self.work.append(mark)

    def works(self, habit):
        if habit == "nothing" or not (self.tree / ".git/graft-synced").exists():
            return
        if habit == "commit":
            self.write("vllm/committed.py", "my commit")
            self.git("add", "vllm/committed.py")
            self.git("commit", "--quiet", "--message", MESSAGE, "vllm/committed.py")
        if (self.tree / "vllm/other.py").exists():
            self.write("vllm/other.py", "my edit")
        self.write("vllm/mine.py", "my new file")

    def follows_advice(self, *command):
        for _ in range(10):
            result = self.checkout.run("scripts/graft", *command)
            said = result.stderr
            assert "Traceback" not in said
            if "are as they were" in said:
                assert self.checkout.inputs() == self.before
            if match := re.search(r"now on (\S+)\. ", said):
                assert (self.checkout.root / "VERSION").read_text() == f"{match[1]}\n"
            if result.returncode == 0:
                return
            if "conflict marker" in said or "resolve the conflicts" in said:
                (self.tree / "vllm/core.py").write_text(RESOLVED)
                command = ("rebase", "--continue")
            elif match := re.search(r"(\S+) is new\. .* git add", said):
                assert self.git("add", f"vllm/{match[1].rpartition('/')[2]}") is not None
            elif match := re.search(r"git reset --soft (\w+)", said):
                assert self.git("reset", "--soft", match[1]) is not None
            elif "git stash -u" in said:
                assert self.git("stash", "-u") is not None
            elif "Run scripts/graft export" in said:
                self.follows_advice("export")
            elif match := re.search(r"git branch NAME (\w+)", said):
                assert self.git("branch", f"mine-{_}", match[1]) is not None
            elif "no rebase is under way" in said:
                if "--abort" in command:
                    return
                command = ("rebase", "1.1.0")
            else:
                raise AssertionError(f"no advice that works: {said}")
        raise AssertionError(f"the advice goes round in a circle: {said}")

    def lost_work(self):
        stashes = (self.git("stash", "list", "--format=%H") or "").split()
        kept = self.git("log", "--all", "--patch", "-m", *stashes) or ""
        kept += "".join(path.read_text() for path in self.tree.glob("vllm/*.py"))
        return [mark for mark in self.work if mark not in kept]


def before_first_checkout(small):
    return ["checkout"], [["checkout"]]


def before_checkout_of_a_changed_series(small):
    small.graft("checkout")
    small.write("patches/demo/core.patch", HEADER + CORE_DIFF.replace("patched", "pulled"))
    return ["checkout"], [["checkout"]]


def before_export(small):
    user = User(small)
    small.graft("checkout")
    user.write("vllm/exported.py", "to export")
    user.git("add", ".")
    user.git("commit", "--quiet", "--message", MESSAGE.replace("Do", "Export"))
    return ["export"], [["export"]]


def before_rebase(small, core="top = 0\n" + NUMBERS):
    small.publish("1.1.0", {"vllm/core.py": core})
    small.graft("checkout")
    return ["rebase", "1.1.0"], [["rebase", "--continue"], ["rebase", "--abort"]]


def before_first_rebase_with_a_conflict(small):
    small.add_patch("demo/new.patch", new_file_diff("vllm/new.txt"))
    small.publish("1.1.0", {"vllm/core.py": THEIRS})
    return ["rebase", "1.1.0"], [["rebase", "--continue"], ["rebase", "--abort"]]


def before_continue(small):
    command, ways_on = before_rebase(small, THEIRS)
    small.report(*command)
    small.write("upstream/vllm/core.py", RESOLVED)
    return ["rebase", "--continue"], ways_on


def before_abort(small):
    before_continue(small)
    return ["rebase", "--abort"], [["rebase", "--abort"]]


def interrupt_each_step(small, prepare, events, numbers, habits, stride=1):
    """Each step meets the next of the signals, of the habits and of the ways on."""
    command, ways_on = prepare(small)
    variants = zip(*map(itertools.cycle, (numbers, habits, ways_on)), strict=False)
    for step, (number, habit, way_on) in zip(itertools.count(1, stride), variants):
        copy = shutil.copytree(small.root, small.root.with_name(f"step {step}"))
        user = User(checkout := Checkout(copy, small.environment))
        user.before = checkout.inputs()
        result = signalled(checkout, number, step, events).run("scripts/graft", *command)
        if "signal sent" not in result.stderr:
            assert step > 2
            return
        print(f"step {step}: {number!r}, {habit}, {way_on}")
        assert "Traceback" not in result.stderr
        user.works(habit)
        user.follows_advice(*way_on)
        if way_on == ["rebase", "--continue"]:
            assert checkout.inputs()[1] == b"1.1.0+graft.1\n"
        user.follows_advice("checkout")
        assert user.lost_work() == []
        shipped = checkout.shipped()
        assert re.search(b"patched|pulled", shipped["vllm/core.py"])
        assert prepare is not before_export or "vllm/exported.py" in shipped
        for path in user.git("ls-files", "vllm").split():
            assert path == "vllm/_version.py" or user.git("show", f"HEAD:{path}") == (
                shipped[path].decode().strip()
            )
        shutil.rmtree(copy)


@pytest.mark.parametrize("prepare", [before_first_checkout, before_export, before_rebase])
def test_at_every_third_write(small, prepare):
    numbers = [signal.SIGINT, signal.SIGKILL, signal.SIGINT]
    interrupt_each_step(small, prepare, WRITES, numbers, ["commit"], stride=3)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
@pytest.mark.parametrize(
    "prepare",
    [
        before_first_checkout,
        before_checkout_of_a_changed_series,
        before_export,
        before_rebase,
        before_first_rebase_with_a_conflict,
        before_continue,
        before_abort,
    ],
)
def test_at_each_step(small, prepare, number):
    interrupt_each_step(small, prepare, ALL_STEPS, [number], ["commit", "edit", "nothing"])


@pytest.mark.parametrize("way_on", ["--continue", "--abort"])
def test_either_command_finishes_a_rebase_that_has_written_its_result(small, way_on):
    before_rebase(small)
    # The writes are the state's, the journals', the patch's, the pins' and then VERSION's.
    signalled(small, signal.SIGINT, 9).run("scripts/graft", "rebase", "1.1.0")
    assert small.inputs()[1] == b"1.1.0+graft.1\n"
    result = small.run("scripts/graft", "rebase", way_on)
    assert result.returncode == 0
    assert "it is finished now" in result.stderr
    assert "as they were" not in result.stderr


def test_a_checkout_that_was_killed_among_its_files_is_finished(small):
    before_checkout_of_a_changed_series(small)
    small.add_patch("other.patch", one_line_diff("vllm/other.py", "other = 1", "other = 2"))
    signalled(small, signal.SIGKILL, 2).run("scripts/graft", "checkout")
    # As git leaves things: HEAD not yet moved, one file begun, and the index locked.
    git(tree := small.root / "upstream", "reset", "--quiet", "--hard", "graft@{1}")
    (tree / "vllm/core.py").write_text("")
    (tree / ".git/index.lock").touch()
    (tree / "vllm/other.py").write_text("my edit\n")
    assert small.error_of("checkout").endswith("git stash -u:\nM vllm/other.py\n")
    assert "pulled" in (tree / "vllm/core.py").read_text()
    assert (tree / "vllm/other.py").read_text() == "my edit\n"
