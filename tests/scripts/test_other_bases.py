"""Building on a wheel that no index lists."""

import shutil
import subprocess

import pytest

from support.projects import NUMBERS, SOURCE, TAGS, git, write_archive, write_wheel


def make_base(folder, version, changes=None, platform="x86_64", binary=b"mine"):
    """A wheel, and its source as git archives a commit: with no _version.py, and with links."""
    source = {path: text.encode() for path, text in (SOURCE | (changes or {})).items()}
    built = {path: data for path, data in source.items() if path.startswith("vllm/")}
    built["vllm/_C.abi3.so"] = binary
    wheel = write_wheel(folder / f"vllm-{version}-{TAGS.format(platform)}", built)
    del source["vllm/_version.py"]
    for path, data in source.items():
        (file := folder / "clone" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    if not (clone := folder / "clone").joinpath(".git").exists():
        (clone / "CLAUDE.md").symlink_to("AGENTS.md")
        git(clone, "init", "--quiet")
        git(clone, "add", ".")
        git(clone, "commit", "--quiet", "--message=All")
        git(clone, "archive", "--prefix=vllm/", f"--output={folder}/a commit.tar.gz", "HEAD")
    return ["--wheel", wheel, "--source", folder / "a commit.tar.gz"]


def test_other_binaries_of_one_release_get_another_version(small, tmp_path):
    official = small.build().name
    names = {official}
    for binary in (b"one", b"two"):
        small.graft("pin", *make_base(tmp_path / "own", "1.0.0", binary=binary)[:2])
        assert small.shipped()["vllm/_C.abi3.so"] == binary
        names.add(small.build().name)
    assert len(names) == 3
    small.graft("pin", "1.0.0")
    assert small.build().name == official
    assert "location" not in (small.root / "patches/upstream.sha256").read_text()


def test_a_cpu_base_keeps_the_word_by_which_vllm_picks_its_platform(small, tmp_path):
    small.write("VERSION", "1.0.0+graft.7\n")
    wheels = [
        make_base(tmp_path / "own", "1.0.0+cpu", platform=p)[1] for p in ("x86_64", "aarch64")
    ]
    small.graft("pin", *(f"--wheel={wheel}" for wheel in wheels))
    (version,) = {small.build("--arch", each).name.split("-")[1] for each in ("x86_64", "aarch64")}
    assert version.startswith("1.0.0+graft.7.h")
    assert version.endswith(".cpu")
    assert f"Version: {version}\n".encode() in small.shipped()["info/METADATA"]
    if shutil.which("buildah"):
        assert "Pass --base" in small.error_of("build", "image")


def test_a_rebase_to_a_commit_and_on_to_a_release(small, tmp_path):
    moved = {"vllm/core.py": NUMBERS.replace("= 2\n", "= -2\n")}
    base = make_base(tmp_path / "nightly", "1.1.0rc1.dev9+g0123abc.cu129", moved)
    base[1] = base[1].rename(base[1].with_name(f"vllm-1.0.0.dev-{TAGS.format('x86_64')}"))
    before = small.inputs()
    other = make_base(tmp_path / "other", "1.0.0")[3]
    assert "such as vllm/core.py" in small.error_of("rebase", *base[:3], other)
    assert "scripts/graft rebase" in small.error_of("pin", *base)
    dry = small.report("rebase", *base, "--dry-run")
    assert small.inputs() == before
    assert small.report("rebase", *base) == dry
    assert dry["patches"][0]["status"] == "merged"
    assert small.inputs()[1] == b"1.1.0rc1.dev9+graft.1\n"
    assert small.build().name.split("-")[1].endswith(".g0123abc.cu129")
    assert b"-2\nline_3 = 3\nline_4 = 4\nline_5 = 'patched'" in small.shipped()["vllm/core.py"]
    small.graft("export")
    assert "already names" in small.run("scripts/graft", "rebase", *base).stderr
    small.publish("1.1.0", moved)
    assert "replace your own base" in small.run("scripts/graft", "rebase", "1.1.0").stderr
    assert small.build().name.startswith("vllm-1.1.0+graft.1.")


@pytest.mark.slow
def test_two_sources_with_one_version_are_told_apart(small, tmp_path):
    tree = small.graft("checkout")
    for feature in ("demo", "easy"):
        small.write(f"vllm_overlay/{feature}/logic.py", "")
    for name, options in (("first", []), ("second", ["--only", "easy"])):
        base = make_base(tmp_path / name, "1.0.0", {"vllm/other.py": f"other = '{name}'\n"})
        small.graft("rebase", *base, *options)
        assert git(tree, "show", "HEAD:vllm/other.py") == f"other = '{name}'"
    assert small.report("rebase", "--from", "1.0.0")["from"].startswith("1.0.0-")
    assert b"patched" in small.shipped()["vllm/core.py"]


@pytest.mark.slow
def test_a_base_inside_the_repository_serves_a_clone(small, tmp_path):
    base = make_base(tmp_path / "own", "1.0.0")
    (small.root / "base").mkdir()
    base[1::2] = [shutil.copy(path, small.root / "base") for path in base[1::2]]
    small.graft("pin", *base)
    wheel = small.build().read_bytes()
    shutil.rmtree(tmp_path / "cache")
    small.root = small.root.rename(tmp_path / "clone")
    assert small.build().read_bytes() == wheel
    check = ["sha256sum", "--check", "--strict", "--ignore-missing", "../patches/upstream.sha256"]
    subprocess.run(check, cwd=small.root / "base", check=True)
    next(small.root.glob("base/*.whl")).write_bytes(b"another")
    assert "has sha256" in small.error_of("build")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("another commit", "such as vllm/other.py"),
        ("no source", "with --source"),
        ("no top folder", "--prefix=vllm/"),
        ("no archive", "not a whole tar archive"),
        ("no wheel", "is no wheel of vllm"),
        ("our own wheel", "without Graft"),
    ],
)
def test_a_bad_base_changes_nothing(small, tmp_path, fault, words):
    base = make_base(tmp_path / "own", "1.1.0.dev1")
    match fault:
        case "another commit":
            base[3] = make_base(tmp_path / "other", "1.1.0.dev1", {"vllm/other.py": "x = 1\n"})[3]
        case "no source":
            del base[2:]
        case "no top folder":
            write_archive(base[3], "vllm", {"__init__.py": b""})
        case "no archive" | "no wheel":
            base[3 if fault == "no archive" else 1].write_text("<html>Sign in</html>")
        case "our own wheel":
            base[1] = small.build()
    before = small.inputs()
    assert words in small.error_of("pin", *base)
    assert small.inputs() == before
