"""The image, built by buildah on stand-ins for upstream's: this Python, pip and a stock wheel."""

import gzip
import io
import json
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from graft_tool.package.build import wheel_version
from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from support.projects import (
    HEADER,
    ROOT,
    SOURCE,
    TAGS,
    Checkout,
    git,
    publish,
    write_wheel,
)

pytestmark = pytest.mark.skipif(not shutil.which("buildah"), reason="needs buildah")

PYTHON = Path(sys._base_executable).resolve()
SITE = "/opt/site"
SOURCE_URL = "--source-url=https://example.com/fork"
PLAIN = ("--quiet", "--tls-verify=false")


@dataclass
class Store:
    """buildah with a store of its own, which needs no daemon and no registry."""

    variables: dict

    def __call__(self, *arguments):
        command = ["buildah", *map(str, arguments)]
        return subprocess.check_output(command, env=os.environ | self.variables, text=True).strip()

    def base(self, wheel, name, *settings):
        container = self("from", "--pull-never", "python")
        python = ["run", f"--volume={wheel.parent}:/mnt:ro", container, "python3", "-m"]
        options = ["-qq", "--no-deps", "--no-index", "--no-compile", f"--target={SITE}"]
        self(*python, "pip", "install", *options, f"/mnt/{wheel.name}")
        # Bytecode that Python would never check against its source.
        stale = ["--invalidation-mode=unchecked-hash", "-l", f"{SITE}/vllm"]
        self(*python, "compileall", "-q", *stale)
        self("config", '--entrypoint=["vllm", "serve"]', *settings, container)
        return self.commit(container, name)

    def commit(self, container, name):
        self("commit", "--quiet", "--disable-compression", "--rm", container, name)
        return name

    def python(self, image, *arguments, options=()):
        return self.run(image, "python3", *arguments, options=options)

    def run(self, image, *command, options=()):
        container = self("from", "--pull-never", image)
        output = self("run", *options, container, *command)
        self("rm", container)
        return output

    def inspect(self, image):
        return json.loads(self("inspect", "--type=image", image))

    def build(self, checkout, base, *options):
        checkout.environment |= self.variables
        return checkout.run("build.sh", "image", "--engine=buildah", f"--base={base}", *options)


def lay_out_python(root):
    stdlib = Path(sysconfig.get_path("stdlib"))
    unneeded = ("*-packages", "test", "idlelib", "config-*", "ensurepip", "*.opt-?.pyc")
    unneeded += ("*tkinter*", "_test*", "*curses*", "_codecs_*", "lib2to3", "pydoc_data", "tests")
    shutil.copytree(
        stdlib, root / stdlib.relative_to("/"), ignore=shutil.ignore_patterns(*unneeded)
    )
    shutil.copytree(Path(find_spec("pip").origin).parent, root / SITE[1:] / "pip")
    (torch,) = Path(sysconfig.get_path("platlib")).glob("torch/lib/libtorch_cpu.so")
    linked = [PYTHON, torch, *root.glob("**/lib-dynload/*.so")]
    listing = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
    for path in {str(PYTHON), *re.findall(r"(/\S+) \(0x", listing)}:
        if not path.startswith(sysconfig.get_path("platlib")):
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / path[1:])
    for folder in ("usr/bin", "mnt", "tmp"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "usr/bin/python3").symlink_to(PYTHON)
    (root / "etc").mkdir(exist_ok=True)
    for name in ("hosts", "hostname", "resolv.conf"):
        (root / "etc" / name).touch()
    (root / "etc/passwd").write_text("root:x:0:0::/tmp:\nvllm:x:2000:0::/tmp:\n")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    for driver in ("overlay", "vfs"):
        config = folder / f"{driver}.conf"
        places = f'graphroot = "{folder}/{driver}"\nrunroot = "{folder}/{driver}-run"\n'
        config.write_text(f'[storage]\ndriver = "{driver}"\n{places}')
        store = Store({"CONTAINERS_STORAGE_CONF": str(config), "BUILDAH_ISOLATION": "chroot"})
        with suppress(subprocess.CalledProcessError):
            store("info")
            break
    lay_out_python(folder / "root")
    container = store("from", "scratch")
    store("copy", "--quiet", container, folder / "root", "/")
    store("config", f"--env=PATH=/usr/bin:{SITE}/bin", f"--env=PYTHONPATH={SITE}", container)
    store.commit(container, "python")
    shutil.rmtree(folder / "root")
    yield store
    store("rm", "--all")
    store("rmi", "--all", "--force")


def small_wheel(tmp_path, release):
    return tmp_path / f"releases/vllm-{release}-{TAGS.format(platform.machine())}"


def top_layer(archive):
    """The OCI archive's number of layers, and the last one uncompressed."""
    with tarfile.open(archive) as tar:

        def blob(digest):
            return tar.extractfile(f"blobs/{digest.replace(':', '/')}").read()

        digest = json.load(tar.extractfile("index.json"))["manifests"][0]["digest"]
        layers = json.loads(blob(digest))["layers"]
        return len(layers), gzip.decompress(blob(layers[-1]["digest"]))


def files_in(layer):
    with tarfile.open(fileobj=io.BytesIO(layer)) as tar:
        return {f"/{entry.name}".removeprefix(f"{SITE}/") for entry in tar if not entry.isdir()}


def test_the_layer_is_thin_reproducible_and_labelled(store, small, tmp_path):
    base = store.base(small_wheel(tmp_path, "1.0.0"), "stock", "--user=vllm")
    rename = "diff --git a/vllm/other.py b/vllm/moved.py\n"
    rename += "rename from vllm/other.py\nrename to vllm/moved.py\n"
    small.add_patch("move.patch", HEADER + rename)
    git(small.root, "init", "--quiet")
    git(small.root, "add", ".")
    git(small.root, "commit", "--quiet", "--message=All")
    git(small.root, "remote", "add", "origin", "https://me:token@example.com/team/graft.git")
    version = small.build().name.split("-")[1]
    archive = tmp_path / "out: 1/image.tar"
    result = store.build(small, base, "--oci-archive", archive)
    assert result.returncode == 0, result.stderr
    image = result.stdout.strip()
    assert image == f"graft-vllm:{version.replace('+', '-')}"
    os.utime(small.root / "vllm_overlay/__init__.py")
    assert store.build(small, base, "--tag=again:1").stdout == "again:1\n"
    assert store.inspect(image)["Manifest"] == store.inspect("again:1")["Manifest"]

    count, layer = top_layer(archive)
    assert count == 3  # Python, stock vLLM and ours.
    assert {name for name in files_in(layer) if not re.search(r"\.pyc$|\.dist-info", name)} == {
        *("vllm/_version.py", "vllm/core.py", "vllm/moved.py", "vllm/.wh.other.py"),
        *("vllm_overlay/__init__.py", "vllm_overlay/manifest.json", "bin/vllm-graft"),
    }
    script = "import vllm.core; print(vllm.__version__, vllm.core.line_5)"
    assert store.python(image, "-c", script) == f"{version} patched"
    config = store.inspect(image)["OCIv1"]["config"]
    assert (config["Entrypoint"], config["User"]) == (["vllm", "serve"], "vllm")
    labels = {
        key.removeprefix("org.opencontainers.image."): v for key, v in config["Labels"].items()
    }
    assert labels["version"] == version
    assert labels["base.digest"] == store.inspect(base)["FromImageDigest"]
    assert labels["revision"] == git(small.root, "rev-parse", "HEAD")
    assert labels["source"] == "https://example.com/team/graft"
    assert labels["graft.patches"] == "demo/core.patch,move.patch"
    # pip removes exactly what RECORD lists.
    script = (
        "import os, subprocess, sys\n"
        "subprocess.run([sys.executable, '-Bm', 'pip', '-qq', 'uninstall', '-y', 'vllm'])\n"
        f"print(sorted(os.listdir('{SITE}')), os.listdir('{SITE}/bin'))"
    )
    assert store.python(image, "-c", script, options=["--user=root"]) == "['bin', 'pip'] ['vllm']"
    assert "files differ" in store.build(small, image).stderr


@pytest.mark.parametrize("release", ["1.1.0", "1.0.0"], ids=["another release", "a fork"])
def test_a_base_with_other_files_is_refused(store, small, tmp_path, release):
    # The file that differs is not one that we replace.
    publish(tmp_path / "other/releases", release, SOURCE | {"vllm/other.py": "other = 2\n"})
    base = store.base(small_wheel(tmp_path / "other", release), f"other-{release}")
    result = store.build(small, base, "--tag=refused", "--oci-archive", tmp_path / "image.tar")
    assert result.returncode == 1
    assert f"holds vLLM {release}, and Graft is pinned to 1.0.0" in result.stderr
    assert "vllm/other.py" in result.stderr
    assert "refused" not in store("images")
    assert not (tmp_path / "image.tar").exists()


def test_a_base_without_vllm_and_one_that_does_not_exist(store, small, tmp_path):
    assert "0 installs of vLLM" in store.build(small, "python").stderr
    assert "pull failed" in store.build(small, f"oci-archive:{tmp_path}/none.tar").stderr


@pytest.mark.slow
def test_new_requirements_and_commands_are_installed_or_refused(store, tmp_path):
    small = Checkout.small(tmp_path, SOURCE | {"requirements/common.txt": "held==1\n"}, ["held==1"])
    base = store.base(small_wheel(tmp_path, "1.0.0"), "requiring")
    fix = "--- a/requirements/common.txt\n+++ b/requirements/common.txt\n"
    small.add_patch("fix.patch", f"{HEADER}{fix}@@ -1 +1,2 @@\n held==1\n+fixed>=2\n")
    small.write("vllm_overlay/demo/feature.toml", '[scripts]\nmine = "vllm_overlay.demo.tool:main"')
    small.write("vllm_overlay/demo/tool.py", "import fixed\ndef main(): print(fixed.number)\n")
    wheels = tmp_path / "wheels"

    def offer(name, number, *requires):
        tag = {f"{name}-{number}.dist-info/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"}
        files = tag | {f"{name}/__init__.py": f"number = {number}\n".encode()}
        write_wheel(wheels / f"{name}-{number}-py3-none-any.whl", files, requires)

    # This one would move a package that vLLM pins.
    offer("fixed", 3, "held==2")
    offer("held", 2)
    result = store.build(small, base, "--tag=required", "--wheelhouse", wheels)
    assert "fixed>=2 cannot be installed" in result.stderr
    assert "required" not in store("images")
    offer("fixed", 2)
    result = store.build(small, base, "--tag=required", "--wheelhouse", wheels)
    assert result.returncode == 0, result.stderr
    assert store.run("required", "mine") == "2"


@pytest.fixture
def registry(tmp_path):
    """The address of a registry on loopback, without TLS."""
    if not shutil.which("docker-registry"):
        pytest.skip("needs docker-registry")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    settings = {"version": 0.1, "storage": storage, "http": {"addr": address}}
    settings["log"] = {"level": "info", "accesslog": {"disabled": True}}
    (config := tmp_path / "registry.yml").write_text(json.dumps(settings))
    with (log := tmp_path / "registry.log").open("w") as output:
        server = subprocess.Popen(["docker-registry", "serve", config], stderr=output)
    try:
        while "listening on" not in log.read_text():
            with pytest.raises(subprocess.TimeoutExpired):
                server.wait(0.05)
        yield address
    finally:
        server.kill()
        server.wait()


def from_registry(name, kind="manifests"):
    address, _, rest = name.partition("/")
    url = f"http://{address}/v2/{rest.replace('@', f'/{kind}/')}"
    types = (f"application/vnd.oci.image.{each}.v1+json" for each in ("index", "manifest"))
    request = urllib.request.Request(url, headers={"Accept": ", ".join(types)})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


@pytest.fixture
def push(store, registry, small, tmp_path):
    """Builds on a base of both platforms. Both hold this machine's Python, so none is emulated."""
    store("manifest", "create", bases := f"{registry}/stock:1")
    for machine in ("amd64", "arm64"):
        name = store.base(small_wheel(tmp_path, "1.0.0"), f"base-{machine}", f"--arch={machine}")
        store("manifest", "add", bases, f"containers-storage:localhost/{name}")
    store("manifest", "push", *PLAIN, "--all", "--rm", bases, f"docker://{bases}")

    def build(platforms):
        options = [f"--tag={registry}/ours:1", "--push", "--insecure", SOURCE_URL]
        result = store.build(small, bases, f"--platform={platforms}", *options)
        assert result.returncode == 0, result.stderr
        assert re.fullmatch(rf"{registry}/ours@sha256:\w{{64}}\n", result.stdout)
        return result.stdout.strip()

    return build


def test_both_platforms_are_pushed_under_one_digest(store, registry, push):
    both = push("linux/amd64,linux/arm64")
    listed = {m["platform"]["architecture"]: m["digest"] for m in from_registry(both)["manifests"]}
    bases = set()
    for machine in ("amd64", "arm64"):
        digest = from_registry(f"{registry}/ours@{listed[machine]}")["config"]["digest"]
        config = from_registry(f"{registry}/ours@{digest}", "blobs")
        assert config["architecture"] == machine
        labels = config["config"]["Labels"]
        assert labels["org.opencontainers.image.source"] == "https://example.com/fork"
        bases.add(labels["org.opencontainers.image.base.digest"])
    assert len(bases) == 2
    store("pull", *PLAIN, both)
    assert store.python(both, "-c", "import vllm.core; print(vllm.core.line_5)") == "patched"


@pytest.mark.slow
def test_the_release_script_and_a_tag_that_is_used_again(store, registry, push, small, tmp_path):
    single, both = push("linux/arm64"), push("linux/amd64,linux/arm64")
    assert single.partition("@")[2] in [each["digest"] for each in from_registry(both)["manifests"]]
    assert push("linux/arm64") == single

    shutil.copytree(ROOT / ".ci", small.root / ".ci")
    small.environment["GRAFT_BASE_IMAGE"] = f"{registry}/stock:1"
    release = [f"{registry}/ours", out := tmp_path / "release", "--insecure", SOURCE_URL]
    assert "VERSION asks for v1.0.0+graft.1" in small.run(".ci/release", "v2", *release).stderr
    assert small.run(".ci/release", "v1.0.0+graft.1", *release).returncode == 0
    assert (out / "image.txt").read_text() == f"{both}\n"
    assert len(list(out.glob("*.whl"))) == len((out / "SHA256SUMS").read_text().splitlines()) == 2

    options = ["--platform=linux/amd64", f"--tag={registry}/ours:1", "--push"]
    assert "needs --insecure" in store.build(small, "base-amd64", *options).stderr
    store("push", *PLAIN, "base-amd64", f"docker://{registry}/stock:amd64")
    result = store.build(small, f"{registry}/stock:amd64", "--insecure", "--platform=linux/arm64")
    assert "is for linux/amd64, and not for linux/arm64" in result.stderr


@pytest.mark.slow
def test_our_series_on_the_official_wheel(store, tmp_path):
    project = Project()
    official = Downloads.from_environment().fetch(project.pins().wheel(platform.machine()))
    result = store.build(Checkout.real(tmp_path / "graft"), store.base(official, "official"))
    assert result.returncode == 0, result.stderr
    image, version = result.stdout.strip(), wheel_version(project, project.contents())
    assert f"Version: {version}\n" in store.python(image, "-m", "pip", "show", "vllm")
    assert f"version   {version}\n" in store.run(image, "vllm-graft", "info")
    # Importing vLLM needs torch, which the stand-in borrows from this environment.
    script = (
        "import sys; sys.path.append('/mnt'); import vllm; print(vllm.__file__, vllm.__version__)"
    )
    borrowed = [f"--volume={sysconfig.get_path('platlib')}:/mnt:ro"]
    output = store.python(image, "-c", script, options=borrowed)
    assert output.split()[-2:] == [f"{SITE}/vllm/__init__.py", version]
    # This patched file is executable in the sdist, and not in the wheel.
    flash = f"{SITE}/vllm/v1/attention/backends/flash_attn.py"
    assert store.python(image, "-c", f"import os; print(os.stat('{flash}').st_mode & 0o111)") == "0"
    layer = json.loads(store.inspect(image)["Manifest"])["layers"][-1]
    assert layer["mediaType"].endswith(".tar")  # So this is its size before compression.
    print(f"The layer takes {layer['size']:,} bytes.")
    assert layer["size"] < 5_000_000
