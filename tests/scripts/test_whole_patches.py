"""A patch ships whole, or the build stops at the line."""

import os
import random
import re
import shutil
import subprocess
import time
import zipfile
from contextlib import suppress

import pytest

from graft_tool.errors import GraftError
from graft_tool.git import Git
from graft_tool.package.build import build_wheel
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.series.applying import SourceFile, apply_series
from graft_tool.series.messages import as_header
from graft_tool.series.patch import Patch
from graft_tool.worktree.importing import import_patches
from graft_tool.worktree.tree import Tree
from support.projects import HEADER, NUMBERS, git, new_file_diff

STOCK = {"vllm/old.py": SourceFile(b"a = 1\nb = 2\n\n")}
EDIT = "--- a/vllm/old.py\n+++ b/vllm/old.py\n@@ -1,3 +1,3 @@\n a = 1\n-b = 2\n+b = 'é'\n \n"
EDITED = {"vllm/old.py": "a = 1\nb = 'é'\n\n".encode()}
MAIL = (
    f"From {'1' * 40} Mon Sep 17 00:00:00 2001\nFrom: A <a@example.com>\nSubject: [PATCH] Fix\n\n"
)
STAT = "---\n vllm/old.py | 2 +-\n 1 file changed, 1 insertion(+), 1 deletion(-)\n\n"
RENAME_STAT = "---\n vllm/{old.py => new.py} | 0\n 1 file changed, 0 insertions(+)\n\n"
SIGNATURE = "-- \n2.39.5\n\n"
GIT_EDIT = f"diff --git a/vllm/old.py b/vllm/old.py\n{EDIT}"


def adding(path, *lines, count=None):
    hunk = f"@@ -0,0 +1,{count or len(lines)} @@\n" + "".join(f"+{line}\n" for line in lines)
    return f"--- /dev/null\n+++ {path}\n{hunk}"


def shipped_by(data):
    patch = Patch("x.patch", data if isinstance(data, bytes) else data.encode())
    patch.check_paths()
    changes = apply_series(STOCK, [patch])
    return {path: change.after and change.after.data for path, change in changes.items()}


ONE = adding("b/vllm/one.py", "1")
FAULTS = {
    "second file with no prefix": (ONE, adding("vllm/two.py", "2"), "no prefix"),
    "no prefix, like a folder of docs": (ONE, adding("vllm/benchmarks/two.py", "2"), "no prefix"),
    "no prefix on requirements": (ONE, adding("requirements/new.txt", "x"), "no prefix"),
    "no folder at all": (ONE, adding("two.py", "2"), "unable to find filename"),
    "an unknown folder": (ONE, adding("b/plugin/two.py", "2"), "no wheel would hold"),
    "a count too small": (adding("b/vllm/one.py", "1", "2"), "+3\n+4\n", "correct the counts"),
    "a count too large": (adding("b/vllm/one.py", "1", count=3), GIT_EDIT, "does not end"),
    "a count that swallows a header": (
        "--- a/tests/t.py\n+++ b/tests/t.py\n",
        f"@@ -1,2 +1,2 @@\n-x\n+y\n{EDIT}",
        "runs into the next",
    ),
    "a removal that looks like a signature": (ONE, "-- \n-more\n", "neither description"),
    "text between files": (ONE, f"It is not to ship.\n{EDIT}", "only quoted"),
    "a hunk with no header": ("", f"@@ -1 +1 @@\n-a\n+b\n{ONE}", "no unified diff holds"),
    "a context diff": ("*** a/vllm/x\n--- b/vllm/x\n", f"{'*' * 15}\n{ONE}", "no unified diff"),
    "a file that diff only names": (ONE, "Only in b/vllm: two.py\n", "neither description"),
    "a file that diff does not show": ("", f"Files a/x and b/x differ\n{ONE}", "no unified diff"),
    "a first file with only a name": ("", f"Index: x\n===\nIndex: y\n===\n{ONE}", "no unified"),
    "a later file with only a name": (ONE, f"Index: x\n===\nIndex: y\n===\n{EDIT}", "neither"),
    "a mail below a signature": (ONE, f"{SIGNATURE}Subject: More\n\nLS0tIGEv\n", "file of its own"),
    "colour": ("", re.sub("(.+)", "\x1b[1m\\1\x1b[m", GIT_EDIT), "--no-color"),
    "colour in a later file": (ONE, re.sub("(.+)", "\x1b[1m\\1\x1b[m", EDIT), "--no-color"),
    "a count of endless digits": (EDIT[:36], f"@@ -1,{'9' * 5000} +1 @@\n", "must stand here"),
    "a header with no hunk": (
        ONE,
        "diff --git a/vllm/two.py b/vllm/two.py\nnew file mode 100644\nindex 0000000..1234567\n",
        "hunks are missing",
    ),
    "no context": ("--- a/vllm/old.py\n+++ b/vllm/old.py\n", "@@ -1,0 +2 @@\n+x\n", "-U0"),
    "cut short in a part that is left out": (
        ONE,
        "--- a/tests/t.py\n+++ b/tests/t.py\n@@ -1,2 +1,2 @@\n-x\n+y\n",
        "ends 1 lines before",
    ),
    "a rename after a change": (
        EDIT,
        "diff --git a/vllm/old.py b/vllm/new.py\nrename from vllm/old.py\nrename to vllm/new.py\n",
        "Split the patch",
    ),
}


@pytest.mark.parametrize(("above", "fault", "words"), FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize(
    "top", [HEADER, f"{MAIL}Why.\n{STAT}{GIT_EDIT}\n{MAIL}---\n"], ids=["", "mail"]
)
def test_a_line_that_would_not_ship_is_named(top, above, fault, words):
    line = (top + above).count("\n") + 1
    with pytest.raises(GraftError, match=rf"patches/x\.patch:{line} .*{words}"):
        shipped_by(top + above + fault)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.removesuffix("\n").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: (text.rstrip() + "\n").encode(),
        lambda text: text.replace(" \n", "\n").encode(),
        lambda text: f"\n{text}\n\n".encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode().replace(b"Why", "Wh\xff".encode("latin-1")),
    ],
    ids=[
        "no last newline",
        "trimmed",
        "last blank line trimmed",
        "trailing spaces trimmed",
        "blank lines around",
        "crlf",
        "byte-order mark",
        "utf-16",
        "latin-1 in the description",
    ],
)
@pytest.mark.parametrize("top", ["Fix\n\nWhy.\n---\n", f"{MAIL}Why.\n{STAT}"], ids=["", "mail"])
def test_a_patch_as_people_save_it(top, save):
    assert shipped_by(save(top + GIT_EDIT)) == EDITED


def test_line_ends_of_cr_alone_are_named():
    with pytest.raises(GraftError, match="end in CR alone"):
        shipped_by((HEADER + EDIT).replace("\n", "\r"))


def test_python_that_was_saved_in_another_encoding_stops_the_build(small):
    small.add_patch("mine.patch", "")
    (small.root / "patches/mine.patch").write_bytes(adding("b/vllm/x.py", "'é'").encode("cp1252"))
    assert "Python cannot read vllm/x.py" in small.error_of("build")


@pytest.mark.parametrize(
    "mailbox",
    [
        f"{MAIL}Try:\n\ndiff --git a/vllm/one.py b/vllm/one.py\n{ONE}\nSee?\n{STAT}{GIT_EDIT}",
        f"{MAIL}Try:\n\n{ONE}{STAT}{GIT_EDIT}-- \n2.39.5\n\n",
        f"{MAIL.replace('PATCH', 'PATCH v2 0/1')}Interdiff:\n{ONE}\n{MAIL}{STAT}{GIT_EDIT}",
        f"{MAIL}{STAT}{GIT_EDIT}\nbase-commit: {'2' * 40}\n-- \nA. Person\n",
        f"{MAIL[:-1]}Content-Transfer-Encoding: quoted-printable\n\n{STAT}"
        + GIT_EDIT.replace("=", "=3D").replace("é", "=C3=A9"),
    ],
    ids=["quoted diff", "quoted diff at the end", "cover letter", "footnotes", "encoded"],
)
def test_only_a_mails_own_diff_ships(mailbox):
    assert shipped_by(mailbox) == EDITED


def test_a_mail_with_no_diffstat_that_may_quote_a_diff_is_refused():
    assert shipped_by(f"{MAIL}Why.\n\n{GIT_EDIT}") == EDITED
    with pytest.raises(GraftError, match="may be one that the message quotes"):
        shipped_by(f"{MAIL}Try:\n\n{ONE}\n{GIT_EDIT}")


COVER = MAIL.replace("PATCH", "PATCH 0/1")
BARE_MAIL = MAIL.partition("\n")[2]
DOUBTS = {
    "two mails with no From line": (BARE_MAIL, f"{ONE}{SIGNATURE}{BARE_MAIL}{STAT}{GIT_EDIT}"),
    "a second mail with no From line": (MAIL, f"{ONE}\n{BARE_MAIL}{STAT}{GIT_EDIT}"),
    "a patch below a signature": (MAIL, f"{ONE}{SIGNATURE}Fix\n{STAT}{GIT_EDIT}"),
    "git show below a mail": (MAIL, f"{ONE}commit {'2' * 40}\n{STAT}{GIT_EDIT}"),
    "a diff below the trailers": (f"{MAIL}Upstream-Status: Pending\n\n", ONE + STAT + GIT_EDIT),
    "a diff below the divider": (f"{MAIL}Why.\n---\n", ONE + STAT + GIT_EDIT),
    "a mail that git did not write": (f"{BARE_MAIL}Why.\n\n", ONE + STAT + GIT_EDIT),
    "a diff in a mail with the number 0": (f"{COVER}Why.\n\n", f"{ONE}\n{MAIL}{STAT}{GIT_EDIT}"),
}


@pytest.mark.parametrize(("above", "rest"), DOUBTS.values(), ids=DOUBTS)
def test_what_may_be_a_change_or_a_quotation_is_named(above, rest):
    line = above.count("\n") + 1
    with pytest.raises(GraftError, match=rf"x\.patch:{line} .*a change or a quotation"):
        shipped_by(above + rest)
    quoted = "".join(f"> {each}" for each in ONE.splitlines(keepends=True))
    assert shipped_by(above + rest.replace(ONE, quoted)) == EDITED


def test_no_patch_hides_below_a_cover_letters_interdiff():
    above = f"{COVER}Interdiff against v1:\n{GIT_EDIT}"
    with pytest.raises(GraftError, match=rf"x\.patch:{above.count(chr(10)) + 1} .*file of its own"):
        shipped_by(f"{above}{SIGNATURE}{ONE}\n{MAIL}{STAT}{GIT_EDIT}")


def test_a_quoted_diff_is_not_passed_over_in_silence(small):
    own = new_file_diff("vllm/x").removeprefix(HEADER)
    small.add_patch("x.patch", f"{MAIL}Try:\n\n{ONE}---\n 1 file changed\n\n{own}")
    assert "x.patch:7: the message quotes this diff" in small.run("build.sh").stderr


@pytest.fixture
def clone(tmp_path):
    """Two commits on STOCK, of several files and hunks each, and the files after each."""
    (tmp_path / "vllm").mkdir()
    git(tmp_path, "init", "--quiet")
    long = NUMBERS.encode()
    states = [
        {"vllm/old.py": STOCK["vllm/old.py"].data},
        {**EDITED, "vllm/long.py": long},
        {**EDITED, "vllm/long.py": b"top\n" + long + b"end\n", "vllm/new.py": b"new\n"},
    ]
    for state in states:
        for path, data in state.items():
            (tmp_path / path).write_bytes(data)
        git(tmp_path, "add", ".")
        git(tmp_path, "commit", "--quiet", "--message=Change\n\nWhy.")
    return tmp_path, states[1:]


@pytest.mark.parametrize("option", ["--start-number=0", "--cover-letter", "--no-stat", "--attach"])
def test_each_commit_of_a_mailbox_ships(clone, option):
    folder, states = clone
    git(folder, "commit", "--quiet", "--allow-empty", "--message=Run the tests again")
    mailbox = git(folder, "format-patch", "--stdout", "--always", "-3", option)
    assert shipped_by(mailbox) == states[-1]


def test_a_mailbox_that_is_cut_at_any_line_ships_whole_commits_or_stops(clone):
    folder, states = clone
    lines = git(folder, "format-patch", "--stdout", "-2").splitlines(keepends=True)
    second = max(number for number, line in enumerate(lines) if line.startswith("From "))
    shipped = []
    for end in range(len(lines) + 1):
        with suppress(GraftError):
            shipped.append(shipped_by("".join(lines[:end])))
            assert shipped[-1] == states[end > second], lines[end - 1]
    assert all(state in shipped for state in states)


def test_a_plain_patch_that_has_less_than_its_diffstat_is_refused():
    stat = " 2 files changed, 2 insertions(+), 1 deletion(-)\n\n"
    assert shipped_by(f"Fix\n---\n{stat}{EDIT}{ONE}") == EDITED | {"vllm/one.py": b"1\n"}
    with pytest.raises(GraftError, match=r"x\.patch:3 .*3 lines in 2 files.* 2 in 1"):
        shipped_by(f"Fix\n---\n{stat}{EDIT}")
    assert shipped_by(f"Fix\n\nUpstream's has\n{stat}---\n{EDIT}") == EDITED


RULE = "=" * 67 + "\n"
IDEA = "Index: x\nIDEA additional info:\nSubsystem: com.intellij.CharsetEP\n<+>UTF-8\n"
LEAD_INS = {
    "PyCharm": IDEA + RULE,
    "PyCharm's shelf": f"{IDEA}Subsystem: com.intellij.BaseRevisionTextPatchEP\n<+>a\\nb\n{RULE}",
    "quilt": f"Index: x\n{RULE}",
    "CVS": f"Index: x\n{RULE}RCS file: x,v\nretrieving revision 1.2\ndiff -u -r1.2 x\n",
    "Mercurial": "diff -r 0123456789ab x\n",
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("lead_in", LEAD_INS.values(), ids=LEAD_INS)
def test_what_other_tools_put_between_files_is_no_fault(lead_in, line_end):
    text = f"Fix\n\n{lead_in}{GIT_EDIT}{lead_in}{ONE}".replace("\n", line_end)
    assert shipped_by(text) == EDITED | {"vllm/one.py": b"1\n"}
    assert Patch("x.patch", text.encode()).description == "Fix"


def files(count, form):
    return "".join(form.replace("@N", str(number)) for number in range(count))


NEW_FILE = adding("b/vllm/@N.py", *"12345")
RENAME = "diff --git a/vllm/@N.py b/vllm/n@N.py\nrename from vllm/@N.py\nrename to vllm/n@N.py\n"
SHAPES = {
    "files": lambda n: files(n, NEW_FILE),
    "files that are left out": lambda n: files(n, NEW_FILE + NEW_FILE.replace("vllm", "tests")),
    "renames": lambda n: files(n, RENAME),
    "a fault in the last file": lambda n: files(n, NEW_FILE) + adding("two.py", "2"),
    "footnotes": lambda n: ONE + "base-commit: 1\n" * 20 * n,
    "names": lambda n: "Index: x\nRCS file: x\n" * 5 * n + ONE,
    "diffstats": lambda n: f"{MAIL}---\n" + " 1 file changed\n" * 5 * n + ONE,
    "subjects": lambda n: MAIL[:-1] + "Subject: [\n" * 5 * n + f"\n{ONE}",
    "a description": lambda n: "Why this is so.\n" * 20 * n + ONE,
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_reading_takes_linear_time(shape):
    def seconds(size):
        patch, start = Patch("x.patch", shape(size).encode()), time.process_time()
        with suppress(GraftError):
            patch.check_paths()
        as_header(patch.description)
        return time.process_time() - start

    # Sixteen times the size: 16 times the time if it is linear, and 256 if it is quadratic.
    assert seconds(4000) < 64 * min(seconds(250), seconds(250))


def test_the_number_of_runs_of_git_does_not_grow_with_the_files(monkeypatch):
    runs, run = [], Git.run
    monkeypatch.setattr(Git, "run", lambda *a, **k: runs.append(a) or run(*a, **k))
    paths = Patch("x.patch", files(64, RENAME).encode()).paths
    assert (len(paths), len(runs)) == (128, 2)


def test_a_patch_above_the_limit_is_refused(small):
    small.add_patch("big.patch", ONE)
    os.truncate(big := small.root / "patches/big.patch", 1 << 40)
    for command in (["build"], ["import", big]):
        assert "big.patch is larger than the limit of 64 MiB" in small.error_of(*command)


@pytest.mark.parametrize("pages", [2, 3])
def test_no_mail_is_lost_to_a_full_temporary_folder(small, tmp_path, pages):
    (folder := tmp_path / "full").mkdir()
    size = pages * os.sysconf("SC_PAGE_SIZE")
    script = f'mount -t tmpfs -o size={size} none "$0" && "$@"'
    mount = ["unshare", "-rm", "sh", "-c", script, folder]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    small.add_patch("x.patch", f"{MAIL}Why.\n\n{ONE}\n{MAIL}Why.\n\n{EDIT}")
    command = [*mount, small.root / "scripts/graft", "status"]
    environment = small.environment | {"TMPDIR": str(folder)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"error: cannot write to {folder}/" in result.stderr


def test_a_later_mail_renames_what_an_earlier_one_changed():
    rename = FAULTS["a rename after a change"][1]
    shipped = shipped_by(f"{MAIL}{STAT}{GIT_EDIT}\n{MAIL}{RENAME_STAT}{rename}")
    assert shipped == {"vllm/old.py": None, "vllm/new.py": EDITED["vllm/old.py"]}


def test_a_tree_that_is_named_vllm_is_a_prefix_like_any_other():
    tests = adding("vllm/tests/test_new.py", "1")
    assert shipped_by(EDIT.replace("a/", "vllm.orig/").replace("b/", "vllm/") + tests) == EDITED


@pytest.mark.parametrize(
    ("description", "status"),
    [
        ("Fix\n\nUpstream-Status: Denied [link]\n\nWhy.\n\nSigned-off-by: A", "Denied"),
        ("Fix\n\nWhy,\nat\nsome\nlength.\nUpstream-Status: Denied", "Denied"),
        (
            "Fix\n\nIt\nhad\nUpstream-Status: Denied\nat\nfirst.\n\nUpstream-Status: Pending",
            "Pending",
        ),
        ("Fix\n\nWhy.", None),
    ],
)
def test_the_status_is_the_trailer(description, status):
    assert Patch("x.patch", f"{description}\n---\n{EDIT}".encode()).status == status


# Lines that mean something in a patch or a mail, for messages and for files.
LINES = [
    *("---", "-- ", "--", "- ", "+", "", " ", "\t", "# comment", "\\ No newline at end of file"),
    *("--- a/vllm/other.py", "+++ b/vllm/other.py", "@@ -1 +1 @@", "-other = 1", "+other = 2"),
    *("++ b/x", "-- a/x", "diff --git a/x b/x", "diff -u shows it", "Index: x", "index 12..34"),
    *("From here on", ">From there", "Only in a: b", "naïve ✓", "crlf\r", "a\x0cb", "=3D"),
    *("new file mode 120000", "Graft-Patch is its name", "Note: a trailer", "plain text"),
]
QUOTED = f"diff --git a/vllm/quoted.py b/vllm/quoted.py\nnew file mode 100644\n{ONE}".replace(
    "one.py", "quoted.py"
)
NAMES = ["vllm/a.txt", "vllm/b c.txt", 'vllm/d"é.txt', "vllm/e/f.txt", "tests/g.py", "docs/h.md"]


def make_random_commit(tree, chance, number):
    def text(most):
        return "\n".join(chance.choices(LINES, k=chance.randint(0, most)))

    (tree / f"vllm/commit_{number}.txt").write_text(text(3))
    for path in (tree / name for name in chance.sample(NAMES, 3)):
        path.parent.mkdir(exist_ok=True)
        action = (
            chance.choice(["edit", "edit", "delete", "rename", "mode"]) if path.exists() else ""
        )
        if action == "delete":
            path.unlink()
        elif action == "rename":
            path.rename(path.with_suffix(f".{number}"))
        elif action == "mode":
            path.chmod(path.stat().st_mode ^ 0o111)
        else:
            lines = path.read_bytes().split(b"\n") if action else []
            place = chance.randint(0, len(lines))
            lines[place : place + chance.randint(0, 2)] = [text(12).encode()]
            path.write_bytes(b"\n".join(lines))
    body = [chance.choice([text(6), text(6), QUOTED]) for _ in range(chance.randint(0, 3))]
    message = "\n\n".join([f"Change {number}", "Why.", *body, "Upstream-Status: Pending"])
    git(tree, "add", "--all")
    git(tree, "commit", "--quiet", "--cleanup=verbatim", "--message", message)


def quote_what_is_in_doubt(mailbox):
    """As the error advises."""
    while True:
        try:
            return Patch("x", mailbox.read_bytes()).messages
        except GraftError as error:
            if not (found := re.match(r"patches/x:(\d+) .*a change or a quotation", str(error))):
                raise
            lines, index = mailbox.read_bytes().split(b"\n"), int(found[1]) - 1
            assert not lines[index].startswith(b"> ")
            lines[index] = b"> " + lines[index]
            mailbox.write_bytes(b"\n".join(lines))


def files_of_wheel(project, downloads):
    with zipfile.ZipFile(build_wheel(project, downloads, project.root / "dist")) as wheel:
        members = (member for member in wheel.infolist() if member.filename.startswith("vllm/"))
        files = {m.filename: (wheel.read(m), bool(m.external_attr >> 16 & 0o100)) for m in members}
    del files["vllm/_version.py"], files["vllm/_C.abi3.so"]
    return files


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 60))]
)
def test_the_wheel_equals_the_tree_after_export_and_after_import(small, tmp_path, seed):
    project, downloads = Project(small.root), Downloads(tmp_path / "cache", tmp_path / "releases")
    tree, chance, series = Tree(project, tmp_path / "tree"), random.Random(seed), project.patches()
    tree.checkout(downloads)
    for number in range(5):
        make_random_commit(tree.folder, chance, number)
    expected = {
        str(path.relative_to(tree.folder)): (path.read_bytes(), bool(path.stat().st_mode & 0o100))
        for path in tree.folder.glob("vllm/**/*")
        if path.is_file() and path.name != "_version.py"
    }
    git(tree.folder, "format-patch", "-5", f"--output={tmp_path / 'mailbox'}")

    assert {patch.status for patch in tree.export()} == {"Pending"}
    assert files_of_wheel(project, downloads) == expected
    exported, files = small.inputs(), git(tree.folder, "rev-parse", "HEAD^{tree}")
    tree.checkout(downloads)
    tree.export(force=True)
    assert (small.inputs(), git(tree.folder, "rev-parse", "HEAD^{tree}")) == (exported, files)

    project.write(series)
    quote_what_is_in_doubt(tmp_path / "mailbox")
    assert len(import_patches(project, downloads, [tmp_path / "mailbox"])) == 5
    assert files_of_wheel(project, downloads) == expected
