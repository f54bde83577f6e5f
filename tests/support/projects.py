"""Graft checkouts for the tool's tests, on a small upstream or on the real one."""

import base64
import compileall
import hashlib
import io
import json
import os
import re
import resource
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from graft_tool.names.libraries import library_pins
from graft_tool.releases.downloads import Downloads

ROOT = Path(__file__).parents[2]
TAGS = "cp38-abi3-manylinux_2_28_{}.whl"
NUMBERS = "".join(f"line_{i} = {i}\n" for i in range(1, 21))
SOURCE = {
    "vllm/__init__.py": "from ._version import __version__\n",
    "vllm/_version.py": "__version__ = version = '{release}'\n",
    "vllm/core.py": NUMBERS,
    "vllm/other.py": "other = 1\n",
    "csrc/kernel.cu": "kernel\n",
    "requirements/common.txt": "numpy\n",
    "tests/test_core.py": "test\n",
}
HEADER = "demo: Change a line\n\nThe demo needs it.\n\nUpstream-Status: Pending\n---\n"
CORE_DIFF = """\
diff --git a/vllm/core.py b/vllm/core.py
--- a/vllm/core.py
+++ b/vllm/core.py
@@ -2,7 +2,7 @@ line_1 = 1
 line_2 = 2
 line_3 = 3
 line_4 = 4
-line_5 = 5
+line_5 = 'patched'
 line_6 = 6
 line_7 = 7
 line_8 = 8
"""


def one_line_diff(path, old, new="changed"):
    return f"{HEADER}--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}\n"


def new_file_diff(path, mode="100644"):
    return (
        f"{HEADER}diff --git a/{path} b/{path}\nnew file mode {mode}\n"
        f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+new\n"
    )


def record_hash(data):
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def write_archive(path, top, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"{top}/{name}")
            member.size, member.mtime = len(data), 10**9  # To diff, time zero means no file.
            archive.addfile(member, io.BytesIO(data))
    return path


def write_wheel(path, files, requires=()):
    """The path's name gives the project and its version."""
    path.parent.mkdir(parents=True, exist_ok=True)
    name, version, *_ = path.name.split("-")
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {line}" for line in requires]
    files = {
        f"{info}/METADATA": "".join(f"{line}\n" for line in metadata).encode(),
        f"{info}/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: cp38-abi3-linux\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}.core:main\n".encode(),
        f"{info}/top_level.txt": f"{name}\n".encode(),
    } | files
    rows = [f"{entry},{record_hash(data)},{len(data)}\n" for entry, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(path, "w") as wheel:
        for entry, data in files.items():
            member = zipfile.ZipInfo(entry)
            member.external_attr = (0o100755 if entry.endswith(".so") else 0o100644) << 16
            wheel.writestr(member, data, zipfile.ZIP_DEFLATED)
    return path


def publish(folder, release, source=SOURCE, requires=()):
    """Write a small release's sdist and wheels; return the text of their pins."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {path: text.replace("{release}", release).encode() for path, text in source.items()}
    written = [write_archive(folder / f"vllm-{release}.tar.gz", f"vllm-{release}", files)]
    for machine in ("x86_64", "aarch64"):
        shipped = {path: data for path, data in files.items() if path.startswith("vllm/")}
        shipped["vllm/_C.abi3.so"] = machine.encode()
        wheel = folder / f"vllm-{release}-{TAGS.format(machine)}"
        written.append(write_wheel(wheel, shipped, requires))
    return "".join(
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in written
    )


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def snapshot(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.relative_to(folder).parts[0] not in (".git", ".pc")
    }


@cache
def _installed_libraries():
    """With bytecode. From their wheels, they would be compiled anew by each command."""
    folder = tempfile.TemporaryDirectory()
    for pin in library_pins():
        shutil.unpack_archive(Downloads.from_environment().fetch(pin), folder.name, "zip")
    compileall.compile_dir(folder.name, quiet=1)
    return folder


@dataclass
class Checkout:
    """A copy of the tool, run as a user runs it."""

    root: Path
    environment: dict

    @classmethod
    def _with(cls, root, names, environment):
        root.mkdir(parents=True)
        # Copied with the tool, its bytecode halves the time of each command.
        compileall.compile_dir(ROOT / "scripts", quiet=1)
        tool = ("build.sh", "Containerfile", "pyproject.toml", "LICENSE", ".gitignore", "scripts")
        for name in (*tool, *names):
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, root / name)
            else:
                shutil.copy(ROOT / name, root / name)
        return cls(root, environment)

    @classmethod
    def real(cls, root):
        return cls._with(root, ("VERSION", "patches", "vllm_overlay"), dict(os.environ))

    @classmethod
    def small(cls, folder, source=SOURCE, requires=()):
        """One patch and one overlay file on a small release, which lies in folder/releases."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "GRAFT_"))}
        environment |= {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PYTHONPATH": _installed_libraries().name,
            "GRAFT_CACHE_DIR": str(folder / "cache"),
            "GRAFT_UPSTREAM_DIR": str(folder / "releases"),
        }
        checkout = cls._with(folder / "a checkout", (), environment)
        checkout.write("VERSION", "1.0.0+graft.1\n")
        pins = publish(folder / "releases", "1.0.0", source, requires)
        checkout.write("patches/upstream.sha256", pins)
        checkout.write("patches/series", "# The top.\n")
        checkout.write("vllm_overlay/__init__.py", "overlay = True\n")
        checkout.add_patch("demo/core.patch", HEADER + CORE_DIFF)
        return checkout

    def publish(self, release, changes, source=SOURCE):
        """Another small release: the source with these files changed, or for None, deleted."""
        files = {path: text for path, text in (source | changes).items() if text is not None}
        return publish(self.root.parent / "releases", release, files)

    def inputs(self):
        """What only a full success may change."""
        return snapshot(self.root / "patches"), (self.root / "VERSION").read_bytes()

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def add_patch(self, name, text):
        self.write(f"patches/{name}", text)
        with (self.root / "patches/series").open("a") as series:
            series.write(f"{name}\n")

    def run(self, program, *arguments, **options):
        command = [self.root / program, *map(str, arguments)]
        options |= {"cwd": self.root.parent, "env": self.environment}
        return subprocess.run(command, capture_output=True, text=True, **options)

    def graft(self, *arguments):
        result = self.run("scripts/graft", *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def build(self, *arguments):
        result = self.run("build.sh", *arguments)
        assert result.returncode == 0, result.stderr
        return Path(result.stdout.strip())

    def shipped(self, *arguments):
        """A new wheel's files, with the folder of its metadata as info/."""
        with zipfile.ZipFile(self.build(*arguments)) as wheel:
            return {re.sub(r".*dist-info/", "info/", n): wheel.read(n) for n in wheel.namelist()}

    def report(self, *arguments):
        """The JSON of a command whose exit status says whether work is needed."""
        result = self.run("scripts/graft", *arguments, "--json")
        assert result.returncode in (0, 3), result.stderr
        return json.loads(result.stdout) | {"exit": result.returncode}

    def with_no_room(self, *arguments):
        """The error of a command that can write only small files."""
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (512, 512))
        return self.error_of(*arguments, preexec_fn=limit)

    def error_of(self, *arguments, **options):
        result = self.run("scripts/graft", *arguments, **options)
        assert result.returncode == 1, result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr
