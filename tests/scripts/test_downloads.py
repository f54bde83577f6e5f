"""Downloads, from an index on loopback."""

import base64
import json
import shutil
import site
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata

import pytest

from graft_tool.files import sha256_of
from graft_tool.names.libraries import library_pins
from graft_tool.releases.downloads import Downloads
from support.projects import TAGS

SDIST = "vllm-1.0.0.tar.gz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if self.headers["Authorization"] != server.authorization:
            return self.send_error(401)
        if refusals := server.refusals.get(self.path.split("/")[1]):
            self.send_response(refusals.pop())
            self.send_header("Retry-After", server.retry_after)
            return self.end_headers()
        kind = "text/html"
        if self.path.startswith("/simple/") and server.json_only:
            if (kind := "application/vnd.pypi.simple.v1+json") not in self.headers["Accept"]:
                return self.send_error(406)
            files = [
                {"url": f"../../files/{path.name}", "hashes": {"sha256": sha256_of(path)}}
                | {"filename": path.name, "yanked": "1.2.0" in path.name and "It was broken."}
                for path in server.folder.iterdir()
            ]
            body = json.dumps({"meta": {"api-version": "1.0"}, "files": files}).encode()
        elif self.path.startswith("/simple/"):
            names = [path.name for path in server.folder.iterdir()]
            links = (f'<a href="../../files/{n}#{server.tails.get(n, "x")}">{n}</a>' for n in names)
            body = "".join(links).encode()
        else:
            body = (server.folder / self.path.removeprefix("/files/")).read_bytes()
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.path.startswith("/files/") and server.cuts:
            server.cuts -= 1
            body = body[:100]
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def index(small, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests = tmp_path / "releases", []
        server.authorization, server.cuts, server.tails = None, 0, {}
        server.refusals, server.retry_after, server.json_only = {}, "0", False
        server.url = f"http://127.0.0.1:{server.server_port}/simple"
        del small.environment["GRAFT_UPSTREAM_DIR"], small.environment["PIP_NO_INDEX"]
        small.environment |= {"PIP_INDEX_URL": server.url, "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_cache_with_no_room_is_no_fault_of_the_index(small, index, tmp_path):
    wheel = f"vllm-1.0.0-{TAGS.format('x86_64')}"
    error = small.with_no_room("build", "--arch=x86_64")
    assert f"cannot write to {tmp_path / 'cache/downloads' / wheel}: " in error
    assert index.requests.count(f"/files/{wheel}") == 1


def test_downloads_once_with_progress_then_works_offline(small, index):
    result = small.run("build.sh")
    assert f"downloading {SDIST}" in result.stderr
    assert "MiB, done" in result.stderr
    index.requests.clear()
    assert small.build() == small.build("--offline")
    assert index.requests == []


def test_pip_conf_and_its_password(small, index, tmp_path):
    index.authorization = "Basic " + base64.b64encode(b"me:p@ss").decode()
    del small.environment["PIP_INDEX_URL"]
    small.environment["PIP_CONFIG_FILE"] = str(config := tmp_path / "pip.conf")
    config.write_text(f"[global]\nindex_url = {index.url.replace('//', '//me:wrong@')}\n")
    error = small.error_of("build")
    assert "401" in error
    assert "wrong" not in error
    config.write_text(f"[global]\nindex-url = {index.url.replace('//', '//me:p%40ss@')}\n")
    assert small.build().exists()


def test_find_links_with_no_index(small, index):
    small.environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index.folder)}
    assert small.build().exists()
    assert index.requests == []


@pytest.mark.parametrize("retry_after", ["0", "Wed, 21 Oct 2015 07:28:00 GMT"])
def test_a_busy_index_is_asked_again_when_it_says(small, index, retry_after):
    index.refusals, index.retry_after = {"simple": [429, 503], "files": [503]}, retry_after
    result = small.run("build.sh")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("trying again in 0.0 s") == 3


def test_an_index_that_stays_busy_is_not_said_to_lack_the_file(small, index):
    index.refusals, small.environment["PIP_RETRIES"] = {"simple": [429] * 9}, "2"
    error = small.error_of("build")
    assert "could not be looked up" in error
    assert "429" in error
    assert len(index.requests) == 3


def test_an_index_that_serves_only_json(small, index):
    index.json_only = True
    assert small.build().exists()
    pins = small.publish("1.1.0", {})
    small.publish("1.2.0", {})
    small.graft("rebase", "latest")
    written = (small.root / "patches/upstream.sha256").read_text()
    assert sorted(written.splitlines()) == sorted(pins.splitlines())


def test_a_base_by_url_is_fetched_from_there_by_a_fresh_cache(small, index, tmp_path):
    index.authorization = "Basic " + base64.b64encode(b"me:secret").decode()
    small.publish("1.1.0.dev5", {})
    files = index.url.replace("/simple", "/files").replace("//", "//me:secret@")
    wheel, source = f"{files}/vllm-1.1.0.dev5-{TAGS.format('x86_64')}", "vllm-1.1.0.dev5.tar.gz"
    assert "its URL pins" in small.error_of("pin", "--wheel", f"{wheel}#sha256={'0' * 64}")
    small.graft("pin", "--wheel", wheel, "--source", f"{files}/{source}")
    assert "secret" not in (small.root / "patches/upstream.sha256").read_text()
    built = small.build().read_bytes()
    shutil.rmtree(tmp_path / "cache")
    assert "may not be downloaded" in small.error_of("build", "--offline")
    assert small.build("--upstream-dir", index.folder).read_bytes() == built
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret\n")
    small.environment["NETRC"] = str(netrc)
    assert small.build().read_bytes() == built
    assert not [path for path in index.requests if path.startswith("/simple")]


def test_a_cut_download_is_tried_again(small, index):
    index.cuts = 2
    assert small.build().exists()


def test_a_broken_download_leaves_nothing(small, index, tmp_path):
    index.cuts = 100
    error = small.error_of("build")
    assert SDIST in error
    assert "ended after 100 of" in error
    assert not list((tmp_path / "cache/downloads").iterdir())
    assert not list(small.root.glob("dist/*"))


def test_a_wrong_hash_is_refused_from_an_index_and_from_a_folder(small, index, tmp_path):
    (index.folder / SDIST).write_bytes(b"not upstream's")
    for flags in ([], ["--upstream-dir", index.folder]):
        assert f"{SDIST} has sha256" in small.error_of("build", *flags)
    assert not list((tmp_path / "cache/downloads").iterdir())


def test_a_damaged_cache_is_refused_offline_and_mended_online(small, index, tmp_path):
    wheel = small.build().read_bytes()
    (tmp_path / "cache/downloads" / SDIST).write_bytes(b"damaged")
    assert f"{SDIST} has sha256" in small.error_of("build", "--offline")
    assert small.build().read_bytes() == wheel


def test_a_missing_file_names_where_it_was_sought(small, index):
    assert f"{SDIST} is not in" in small.error_of("build", "--offline")
    (index.folder / SDIST).unlink()
    assert f"{index.url}/vllm/: not listed" in small.error_of("build")


def test_latest_is_the_newest_final_release_and_its_pins_come_from_the_index(small, index):
    pins = small.publish("1.10.0", {})
    for release in ("1.9.0", "1.11.0rc1", "1.12.0", "1.13.0"):
        small.publish(release, {})
    index.tails = {name: f"sha256={digest}" for digest, name in map(str.split, pins.splitlines())}
    index.tails["vllm-1.12.0.tar.gz"] = 'x" data-yanked="'
    for wheel in index.folder.glob("vllm-1.13.0-*.whl"):
        wheel.unlink()
    assert small.report("rebase", "latest")["to"] == "1.10.0"
    written = (small.root / "patches/upstream.sha256").read_text()
    assert sorted(written.splitlines()) == sorted(pins.splitlines())
    assert not [path for path in index.requests if "abi3" in path]


def test_a_release_that_the_index_gives_no_hashes_for_is_pinned_by_its_content(small, index):
    pins = small.publish("1.1.0", {})
    small.graft("rebase", "1.1.0")
    written = (small.root / "patches/upstream.sha256").read_text()
    assert sorted(written.splitlines()) == sorted(pins.splitlines())


def test_a_release_that_differs_from_the_indexs_hash_is_refused(small, index):
    small.publish("1.1.0", {})
    index.tails["vllm-1.1.0.tar.gz"] = "sha256=" + "0" * 64
    before = small.inputs()
    assert "but the index pins" in small.error_of("rebase", "1.1.0")
    assert small.inputs() == before


@pytest.mark.skipif(
    any(metadata.distributions(name="griffelib", path=site.getsitepackages())),
    reason="griffe is installed",
)
def test_only_the_name_check_needs_its_library_and_it_downloads_it(small, index):
    (pin,) = library_pins()
    del small.environment["PYTHONPATH"]
    small.build()
    error = small.error_of("check")
    assert pin.filename in error
    assert "pip install" in error
    shutil.copy(Downloads.from_environment().fetch(pin), index.folder)
    small.graft("check")
    small.graft("check", "--offline")
