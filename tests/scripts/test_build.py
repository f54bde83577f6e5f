"""What goes into a wheel, and what stops a build, on a small upstream."""

import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

from graft_tool.errors import GraftError, explain
from graft_tool.git import Git
from graft_tool.project import Project
from graft_tool.releases import pins
from support.projects import CORE_DIFF, HEADER, git, new_file_diff, one_line_diff
from support.signals import stopped_at_first_write


def test_patches_add_change_rename_and_delete(small):
    small.add_patch("demo/new.patch", new_file_diff("vllm/new.py"))
    small.add_patch(
        "demo/move.patch",
        f"{HEADER}diff --git a/vllm/other.py b/vllm/moved.py\nsimilarity index 100%\n"
        "rename from vllm/other.py\nrename to vllm/moved.py\n",
    )
    small.add_patch("demo/test.patch", one_line_diff("tests/test_core.py", "test"))
    wheel = zipfile.ZipFile(small.build())
    assert b"line_5 = 'patched'" in wheel.read("vllm/core.py")
    assert wheel.read("vllm/new.py") == b"new\n"
    assert wheel.read("vllm/moved.py") == b"other = 1\n"
    assert not {"vllm/other.py", "tests/test_core.py"} & set(wheel.namelist())


def test_version_follows_patches_and_overlay_and_dist_keeps_one_wheel(small):
    first = small.build()
    small.write("vllm_overlay/__init__.py", "overlay = 2\n")
    second = small.build()
    small.write("patches/demo/core.patch", HEADER + CORE_DIFF.replace("patched", "again"))
    third = small.build()
    assert len({first.name, second.name, third.name}) == 3
    assert list(third.parent.iterdir()) == [third]


def test_two_builds_at_once_both_keep_their_wheels(small):
    for feature in ("demo", "extra"):
        small.write(f"vllm_overlay/{feature}/logic.py", "")
    earlier = small.build()
    # The first build stops just before its wheel takes its name, and a second runs meanwhile.
    with stopped_at_first_write(small, "build", "--only", "demo") as first:
        second = small.build("--only", "extra")
        first.send_signal(signal.SIGCONT)
        printed = Path(first.stdout.read().strip())
    assert sorted(earlier.parent.iterdir()) == sorted([printed, second])


def test_the_next_build_removes_what_a_killed_one_left(small):
    with stopped_at_first_write(small, "build") as killed:
        killed.kill()
    (left,) = (small.root / "dist").iterdir()
    small.write("dist/.mine.partial", "the user's")
    assert left.name.endswith(".partial")
    assert [path.name for path in small.build().parent.glob(".*")] == [".mine.partial"]


def test_litter_times_and_modes_do_not_change_the_bytes(small):
    before = small.build().read_bytes()
    for litter in ("__pycache__/x.pyc", "__init__.py~", ".DS_Store"):
        small.write(f"vllm_overlay/{litter}", "litter")
    os.utime(small.root / "vllm_overlay/__init__.py", (1, 1))
    (small.root / "vllm_overlay/__init__.py").chmod(0o777)
    assert small.build().read_bytes() == before


def test_out_folder_keeps_earlier_builds(small, tmp_path):
    for machine in ("x86_64", "aarch64"):
        wheel = small.build("--arch", machine, "--out", tmp_path / "out")
        assert wheel.name.endswith(f"_{machine}.whl")
        assert zipfile.ZipFile(wheel).read("vllm/_C.abi3.so") == machine.encode()
    assert len(list((tmp_path / "out").iterdir())) == 2


def test_only_leaves_out_the_other_features_and_nothing_else(small):
    for path in ("demo/logic.py", "extra/logic.py", "shared.py"):
        small.write(f"vllm_overlay/{path}", "")
    for name in ("extra/extra", "site/own", "top"):
        small.add_patch(f"{name}.patch", new_file_diff(f"vllm/{name.rpartition('/')[2]}.py"))
    full = small.build()
    everything = set(zipfile.ZipFile(full).namelist())
    subset = small.build("--only", "demo")
    left_out = everything - set(zipfile.ZipFile(subset).namelist())
    assert {name for name in left_out if "dist-info" not in name} == {
        "vllm/extra.py",
        "vllm_overlay/extra/logic.py",
    }
    assert b"patched" not in zipfile.ZipFile(other := small.build("--only=extra")).read(
        "vllm/core.py"
    )
    assert len({full.name, subset.name, other.name}) == 3
    assert small.build("--only", "extra,demo") == full
    assert "the features are: demo, extra" in small.error_of("build", "--only", "demo,site")


def test_only_builds_while_another_feature_does_not_apply(small):
    small.write("vllm_overlay/demo/logic.py", "")
    small.write("vllm_overlay/late/logic.py", "")
    small.add_patch("late/hook.patch", one_line_diff("vllm/other.py", "other = 2"))
    assert "does not apply" in small.error_of("build")
    assert small.build("--only", "demo").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--tag", "x"],
        ["image", "--arch", "x86_64"],
        ["--only="],
        ["image", "--push"],
        ["source", "--from-source"],
        ["--no-build-isolation"],
    ],
)
def test_an_option_that_would_do_nothing_is_refused(small, arguments):
    assert small.run("build.sh", *arguments).returncode == 2


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"# Why.\n\n  {text.strip()}  # Here.\n\n".encode(),
        lambda text: text.replace(".patch", ".patch -p1").strip().encode(),
    ],
    ids=["crlf", "byte-order mark", "utf-16", "comments", "-p1 and no last newline"],
)
def test_files_as_people_save_them_give_the_same_wheel_and_rebase(small, save):
    wheel = small.build().read_bytes()
    for name in ("VERSION", "patches/series", "patches/upstream.sha256"):
        (small.root / name).write_bytes(save((small.root / name).read_text()))
    assert small.build().read_bytes() == wheel
    small.publish("1.1.0", {})
    small.graft("rebase", "1.1.0")
    assert small.build().name.startswith("vllm-1.1.0+graft.1.")


def test_an_all_digit_digest_survives_normalisation():
    version = pins.Version("0.35.0", 1).with_digest("0" * 64)
    assert str(Version(version)) == version


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        (one_line_diff("vllm/other.py", "other = 2"), ["does not apply", "vllm/other.py:1"]),
        (one_line_diff("vllm/gone.py", "x"), ["does not apply", "vllm/gone.py"]),
        (one_line_diff("csrc/kernel.cu", "kernel"), ["csrc/kernel.cu", "--from-source"]),
        (new_file_diff("vllm/_C.abi3.so"), ["_C.abi3.so", "compiled code"]),
        (new_file_diff("site_plugin/new.py"), ["site_plugin/new.py", "no wheel would hold"]),
        (new_file_diff("setup.py"), ["setup.py", "packaging"]),
        (one_line_diff("vllm/_version.py", "x"), ["_version.py", "VERSION"]),
        (new_file_diff("vllm/../../outside.py"), ["outside.py", "leaves the tree"]),
        (new_file_diff(".git/config"), [".git/config", "leaves the tree"]),
        (new_file_diff("vllm/link", "120000"), ["link"]),
        (
            HEADER + CORE_DIFF.partition("\n")[2].replace(" a/", " ").replace(" b/", " "),
            ["core.py"],
        ),
        (HEADER, ["not a valid unified diff"]),
        (HEADER + CORE_DIFF[:-30], ["not a valid unified diff"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_bad_patch_stops_the_build(small, patch, words):
    small.add_patch("demo/bad.patch", patch)
    error = small.error_of("build")
    assert all(word in error for word in ["patches/demo/bad.patch", *words]), error
    assert not list(small.root.glob("dist/*"))


def test_a_hunk_that_needs_fuzz_fails(small):
    small.write("patches/demo/core.patch", HEADER + CORE_DIFF.replace(" line_2 = 2", " line_2 = 0"))
    assert "does not apply" in small.error_of("build")


@pytest.mark.parametrize(
    ("series", "words"),
    [
        ("", "patches/demo/core.patch is not in patches/series"),
        ("demo/core.patch\ndemo/lost.patch\n", "patches/demo/lost.patch is missing"),
        ("demo/core.patch\ndemo/core.patch\n", "series:2 lists demo/core.patch a second time"),
        ("demo/core.patch\n../VERSION\n", "leaves patches/"),
        ("demo/core.patch -p0\n", "Only -p1"),
    ],
)
def test_a_bad_series_stops_the_build(small, series, words):
    small.write("patches/series", series)
    assert words in small.error_of("build")


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("two.PATCH", b"", "series. List it"),
        ("two.patch.txt", CORE_DIFF.encode("utf-16"), "series, and has a diff at line 1"),
        ("local/12345", (HEADER + CORE_DIFF).encode(), "series, and has a diff at line 7"),
    ],
    ids=["capitals", "a second suffix", "no suffix"],
)
def test_an_unlisted_patch_of_any_name_is_not_ignored(small, name, data, words):
    for other in ("README.md", f"{name}.orig"):
        small.write(f"patches/{other}", CORE_DIFF if "orig" in other else "Notes\n---\n")
    assert len(Project(small.root).patches()) == 1
    (small.root / "patches" / name).write_bytes(data)
    with pytest.raises(GraftError, match=f"patches/{name} is not in patches/{words}"):
        Project(small.root).patches()


@pytest.mark.parametrize(("command", "place"), [("build", "dist/vllm-"), ("pin", ".graft-undo")])
def test_a_write_that_finds_no_room_names_its_path(small, command, place):
    small.publish("1.1.0", {})
    before, arguments = small.inputs(), [command, "1.1.0"] if command == "pin" else [command]
    assert f"error: cannot write to {small.root / place}" in small.with_no_room(*arguments)
    assert small.inputs() == before


def test_a_full_disk_is_not_taken_for_an_answer_of_gits(tmp_path):
    git(tmp_path, "init", "--quiet")
    git(tmp_path, "commit", "--quiet", "--allow-empty", "--message=Empty")
    with pytest.raises(OSError, match="No space left") as caught:
        Git(tmp_path).succeeds("archive", "--output=/dev/full", "HEAD")
    assert f"cannot write to {tmp_path}: " in explain(caught.value)


def test_a_failed_build_keeps_the_last_wheel(small):
    wheel = small.build()
    small.write("VERSION", "2.0.0+graft.1\n")
    assert "0 pins" in small.error_of("build")
    small.write("VERSION", "1.0.0\n")
    assert "0.36.0+graft.1" in small.error_of("build")
    assert list(wheel.parent.iterdir()) == [wheel]


def test_a_link_in_the_overlay_stops_the_build(small):
    (small.root / "vllm_overlay/link.py").symlink_to(small.root / "VERSION")
    assert "vllm_overlay/link.py is a link" in small.error_of("build")


def test_a_patch_without_a_reason_builds_with_a_warning(small):
    small.write("patches/demo/core.patch", CORE_DIFF)
    result = small.run("build.sh")
    assert result.returncode == 0
    assert "why it exists" in result.stderr
    assert "upstream status" in result.stderr


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_repository_installs_by_git_url(small, tmp_path, installer):
    version = small.build().name.split("-")[1]
    root = small.root.rename(tmp_path / "repository")
    git(root, "init", "--quiet")
    git(root, "add", ".")
    git(root, "commit", "--quiet", "--message=All")
    pip = {"pip": ["pip"], "uv": ["uv", "--no-cache", "--offline", "pip"]}[installer]
    python = ["--python", sys.executable] if installer == "uv" else []
    command = [sys.executable, "-m", *pip, "install", *python, "--target", tmp_path / "site"]
    subprocess.run([*command, f"git+{root.as_uri()}"], env=small.environment, check=True)
    script = "import vllm.core, vllm_overlay; print(vllm.__version__, vllm.core.line_5)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "site")
    assert output.decode().split() == [version, "patched"]


def test_the_backends_sdist_builds_the_same_wheel(small, tmp_path):
    wheel = small.build()
    # uv build makes an sdist, then a wheel from that sdist.
    uv = [
        sys.executable,
        "-m",
        "uv",
        "build",
        "--no-cache",
        "--offline",
        "--python",
        sys.executable,
    ]
    subprocess.run([*uv, "-o", tmp_path / "out", small.root], env=small.environment, check=True)
    assert (tmp_path / "out" / wheel.name).read_bytes() == wheel.read_bytes()
