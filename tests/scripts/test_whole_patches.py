"""A patch ships whole, or the build stops at the line."""

import random
import zipfile

import pytest

from graft_tool.errors import GraftError
from graft_tool.package.build import build_wheel
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from graft_tool.series.applying import SourceFile, apply_series
from graft_tool.series.patch import Patch
from graft_tool.worktree.importing import import_patches
from graft_tool.worktree.tree import Tree
from support.projects import HEADER, git

STOCK = {"vllm/old.py": SourceFile(b"a = 1\nb = 2\n\n")}
EDIT = "--- a/vllm/old.py\n+++ b/vllm/old.py\n@@ -1,3 +1,3 @@\n a = 1\n-b = 2\n+b = 'é'\n \n"
EDITED = {"vllm/old.py": "a = 1\nb = 'é'\n\n".encode()}
MAIL = (
    f"From {'1' * 40} Mon Sep 17 00:00:00 2001\nFrom: A <a@example.com>\nSubject: [PATCH] Fix\n\n"
)
STAT = "---\n vllm/old.py | 2 +-\n 1 file changed, 1 insertion(+), 1 deletion(-)\n\n"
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


def test_a_later_mail_renames_what_an_earlier_one_changed():
    rename = FAULTS["a rename after a change"][1]
    shipped = shipped_by(f"{MAIL}{STAT}{GIT_EDIT}\n{MAIL}{STAT}{rename}")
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
    assert len(import_patches(project, downloads, [tmp_path / "mailbox"])) == 5
    assert files_of_wheel(project, downloads) == expected
