"""A user's own patches: imported, dropped in or made with quilt; and status and check."""

import os
import shutil
import subprocess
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
)

SUBJECT = "[Bugfix] Mend the other, with a subject that is long enough to be folded in a mail"


@pytest.fixture
def pull_request(tmp_path):
    """A fix with tests and docs that do not apply to the pin, then a commit of tests alone."""
    clone = tmp_path / "clone"
    git(tmp_path, "init", "--quiet", "clone")

    def commit(message, files):
        for path, text in files.items():
            (clone / path).parent.mkdir(exist_ok=True)
            (clone / path).write_text(text)
        git(clone, "add", ".")
        git(clone, "commit", "--quiet", "--message", message)

    commit("Base", SOURCE | {"tests/test_core.py": "newer\n", "docs/page.md": "old\n"})
    outside = {"tests/test_core.py": "fixed\n", "docs/page.md": "new\n", "docs/plot.png": "\0\1"}
    commit(f"{SUBJECT}\n\nIt was wrong.", outside | {"vllm/other.py": "other = 2\n"})
    commit("More tests", {"tests/test_core.py": "more\n"})
    (tmp_path / "1.patch").write_text(git(clone, "format-patch", "--stdout", "-2") + "\n")
    return tmp_path / "1.patch"


def other(checkout):
    return zipfile.ZipFile(checkout.build()).read("vllm/other.py")


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_import_takes_the_wheels_part_of_a_pull_request(small, pull_request, line_end):
    pull_request.write_bytes(pull_request.read_bytes().replace(b"\n", line_end))
    patch = Path(small.graft("import", pull_request, "--status", "Backport [1]"))
    assert patch.parent.name == "local"
    assert patch.read_text().startswith(
        f"{SUBJECT}\n\nIt was wrong.\n\nAuthor: Test <test@localhost>\n"
        "Upstream-Status: Backport [1]\n---\ndiff --git a/vllm/other.py"
    )
    assert other(small) == b"other = 2\n"
    assert small.report("check")["exit"] == 0
    before = small.inputs()
    small.graft("checkout")
    small.graft("export", "--force")
    assert small.inputs() == before


def test_a_pull_request_may_also_go_into_the_series_as_it_is(small, pull_request):
    small.add_patch("1.patch", pull_request.read_text())
    assert other(small) == b"other = 2\n"
    assert git(small.graft("checkout"), "log", "-1", "--format=%s") == SUBJECT
    small.publish("1.1.0", {})
    small.graft("rebase", "1.1.0")
    assert other(small) == b"other = 2\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (one_line_diff("vllm/other.py", "other = 7"), "bad.patch does not apply"),
        (new_file_diff("vllm/_C.abi3.so"), "compiled code"),
        (one_line_diff("tests/test_core.py", "test"), "nothing there changes a file under vllm/"),
        ("<html>Sign in</html>", "holds no diff"),
        (new_file_diff("vllm/x.py").replace("+new", "+'\xe9'"), "Python cannot read vllm/x.py"),
        (one_line_diff("vllm/other.py", "other = 1", "other = 1"), "no build would take"),
    ],
    ids=["no fit", "compiled", "tests alone", "no patch", "latin-1", "no effect"],
)
def test_a_bad_import_changes_nothing(small, tmp_path, text, words):
    (tmp_path / "bad.patch").write_text(text, "latin-1")
    before = small.inputs()
    assert words in small.error_of("import", tmp_path / "bad.patch")
    assert small.inputs() == before


def test_a_binary_file_may_be_renamed(tmp_path):
    small = Checkout.small(tmp_path, source := SOURCE | {"vllm/table.bin": "\0\1"})
    move = "diff --git a/vllm/table.bin b/vllm/{1}\n{0} from vllm/table.bin\n{0} to vllm/{1}\n"
    small.write("copy.patch", HEADER + move.format("copy", "copied.bin"))
    assert "binary file vllm/copied.bin" in small.error_of("import", small.root / "copy.patch")
    small.write("rename.patch", HEADER + move.format("rename", "moved.bin"))
    small.graft("import", small.root / "rename.patch")
    small.publish("1.1.0", {}, source)
    small.graft("rebase", "1.1.0")
    files = small.shipped()
    assert {name: files[name] for name in files if ".bin" in name} == {"vllm/moved.bin": b"\0\1"}


def test_import_never_overwrites_a_patch(small, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).write_text(new_file_diff(f"vllm/{name}.py"))
        small.graft("import", tmp_path / name)
    assert {"vllm/a.py", "vllm/b.py"} <= set(zipfile.ZipFile(small.build()).namelist())


@pytest.mark.skipif(not shutil.which("quilt"), reason="needs quilt")
def test_a_patch_made_with_quilt_builds_and_is_carried(small, tmp_path):
    shutil.unpack_archive(tmp_path / "releases/vllm-1.0.0.tar.gz", tmp_path)
    source = tmp_path / "vllm-1.0.0"
    (source / "patches").symlink_to(small.root / "patches")

    def quilt(*arguments):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("QUILT_")}
        subprocess.run(
            ["quilt", "--quiltrc=-", *arguments], cwd=source, env=environment, check=True
        )

    quilt("push", "-a")
    quilt("new", "mine.patch")
    quilt("add", "vllm/other.py", "vllm/added.py")
    (source / "vllm/other.py").write_text("other = 2\n")
    (source / "vllm/added.py").write_text("added = 1\n")
    quilt("refresh")
    assert other(small) == b"other = 2\n"
    small.publish("1.1.0", {"vllm/core.py": "top = 0\n" + NUMBERS})
    small.graft("rebase", "1.1.0")
    assert other(small) == b"other = 2\n"
    assert "vllm/added.py" in zipfile.ZipFile(small.build()).namelist()


def test_status_shows_each_patch(small):
    small.write("vllm_overlay/demo/logic.py", "")
    small.add_patch("mine.patch", new_file_diff("vllm/new.py").replace("Pending", "Denied [1]"))
    _, first, second, total = small.graft("status").splitlines()
    assert first.split() == ["demo/core.patch", "demo", "+1", "-1", "Pending", "vllm/core.py"]
    assert second.split() == ["mine.patch", "-", "+1", "-0", "Denied", "vllm/new.py"]
    assert total.startswith("2 patches add or change 2 lines in 2 files; Graft's own take 0 of")
    small.add_patch("common/new.patch", new_file_diff("vllm/shared.py"))
    assert "3 lines in 3 files; Graft's own take 1 of" in small.graft("status")
    assert [patch["feature"] for patch in small.report("status")["patches"]] == ["demo", None, None]


def test_check_lints_the_series(small):
    assert small.report("check") == {"faults": [], "findings": [], "exit": 0}
    for feature in ("demo", "late"):
        small.write(f"vllm_overlay/{feature}/logic.py", "")
    small.add_patch(
        "late/on-top.patch", CORE_DIFF.replace("'patched'", "6").replace("5 = 5", "5 = 'patched'")
    )
    small.add_patch("idle.patch", one_line_diff("tests/test_core.py", "test"))
    report = small.report("check")
    words = ["why it exists", "upstream status", "has no effect", "late needs another feature's"]
    assert report["exit"] == 3
    assert all(word in fault for word, fault in zip(words, report["faults"], strict=True))


def test_check_reports_each_importer_of_what_a_patch_takes_away(tmp_path):
    importers = {
        "vllm/a.py": "from vllm.other import other\n",
        "vllm/b.py": "def f():\n    from . import other\n",
        "vllm/c.py": "import vllm.other as renamed\n",
        "vllm/d.py": "from vllm import core\nprint(core.line_20)\n",
        "vllm/e.py": "BACKEND = 'vllm.other.other'\n",
        "vllm/sound.py": "from vllm.core import line_1 as other\n",
    }
    small = Checkout.small(tmp_path, SOURCE | importers)
    move = "diff --git a/vllm/other.py b/vllm/moved.py\nrename from vllm/other.py\n"
    drop = "--- a/vllm/core.py\n+++ b/vllm/core.py\n@@ -19,2 +19 @@\n line_19 = 19\n-line_20 = 20\n"
    small.add_patch("move.patch", f"{HEADER}{move}rename to vllm/moved.py\n")
    small.add_patch("drop.patch", HEADER + drop)
    report = small.report("check")
    places = {
        (finding["name"], place["path"], place["line"])
        for finding in report["findings"]
        for place in finding["places"]
    }
    assert report["exit"] == 3
    assert places == {
        ("vllm.other.other", "vllm/a.py", 1),
        ("vllm.other", "vllm/b.py", 2),
        ("vllm.other", "vllm/c.py", 1),
        ("vllm.core.line_20", "vllm/d.py", 2),
        ("vllm.other.other", "vllm/e.py", 1),
    }


def test_check_holds_only_grafts_patches_to_their_hooks(small):
    for module in ("dotcache/hooks", "dotcache/inner", "recoverssm/hooks", "common/shared"):
        small.write(f"vllm_overlay/{module}.py", "name = 1\n")
    imports = {
        "dotcache/hook": "from vllm_overlay.dotcache import hooks",
        "dotcache/shared": "from vllm_overlay.common.shared import name",
        "dotcache/inner": "from vllm_overlay.dotcache import hooks, inner",
        "dotcache/other": "import vllm_overlay.recoverssm.hooks",
        "dotcache/pending": "from vllm_overlay.dotcache.hooks import name",
        "local/pending": "from vllm_overlay.dotcache.inner import name",
    }
    for number, (name, line) in enumerate(imports.items()):
        patch = new_file_diff(f"vllm/file_{number}.py").replace("+new", f"+{line}")
        status = "Pending" if "pending" in name else "Inappropriate [hook into the overlay]"
        small.add_patch(f"{name}.patch", patch.replace("Pending", status))
    assert [fault.partition(". ")[0] for fault in small.report("check")["faults"]] == [
        "patches/dotcache/inner.patch imports vllm_overlay.dotcache.inner",
        "patches/dotcache/other.patch imports vllm_overlay.recoverssm.hooks",
        "patches/dotcache/pending.patch imports the overlay, so it is not Pending",
    ]
