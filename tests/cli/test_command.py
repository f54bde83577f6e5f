"""`vllm-graft` as installed. Without a GPU, the interpreter runs its checks at small sizes."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

import vllm_overlay
from graft_tool.project import Project
from harness.engine import child_environment
from vllm_overlay.cli import main as cli
from vllm_overlay.cli import node, runner, verify
from vllm_overlay.common.trials.trial import Check, Gap, Trial

ON_GPU = torch.cuda.is_available()
COMMAND = [sys.executable, "-P", "-m", "vllm_overlay.cli"]
ON_CPU = [sys.executable, "-P", Path(__file__).with_name("verify_on_cpu.py")]


def run(command, **variables):
    environment = child_environment(variables)
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    return result


def run_verify(*features, **variables):
    return run([*([*COMMAND, "verify"] if ON_GPU else ON_CPU), *features], **variables)


def test_info_describes_this_build():
    contents, version = Project().contents(), metadata.version("vllm")
    (entry,) = metadata.entry_points(group="console_scripts", name="vllm-graft")
    assert entry.load() is cli.main
    build = json.loads(run([*COMMAND, "info", "--json"]).stdout)
    assert (build["version"], build["upstream"]) == (version, version.partition("+")[0])
    assert (build["digest"], build["features"]) == (contents.digest, contents.features)
    assert [patch["name"] for patch in build["patches"]] == [p.name for p in contents.patches]

    result = run([sys.executable, "-X", "importtime", *COMMAND[1:], "info"])
    for word in (version, contents.digest, *contents.features, *(p.name for p in contents.patches)):
        assert word in result.stdout
    assert not re.search(r"\| +(torch|vllm|yaml|psutil)$", result.stderr, re.M)


@pytest.mark.parametrize("words", ["info", "info --json", "plan --help"])
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_gone(words, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    environment = child_environment({"PYTHONUNBUFFERED": unbuffered})
    with open(writer) as out:
        command = [*COMMAND, *words.split()]
        result = subprocess.run(command, env=environment, stdout=out, stderr=subprocess.PIPE)
    assert result.stderr == b"" and (result.returncode == 141 or "--help" in words)


def test_outside_a_wheel(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cli, "MANIFEST", tmp_path / "manifest.json")
    assert cli.main(["info"]) == 3
    assert "Install the wheel" in capsys.readouterr().err


def test_a_feature_that_is_not_built_in():
    result = run([*COMMAND, "verify", "fish"])
    assert result.returncode == 2
    assert "has no fish. It has: dotcache, fish_kvcache" in result.stderr


def test_with_no_gpu():
    result = run([*COMMAND, "verify"], CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (3, "")
    assert "no usable NVIDIA GPU" in result.stderr and "Traceback" not in result.stderr


def test_an_old_or_a_busy_gpu():
    node.refuse_unfit("A100", (8, 0), 39.0)
    with pytest.raises(node.UnusableError, match=r"T4 is not supported.*7\.5"):
        node.refuse_unfit("T4", (7, 5), 15.0)
    with pytest.raises(node.UnusableError, match=r"1\.5 GiB free"):
        node.refuse_unfit("H100", (9, 0), 1.5)


@pytest.mark.parametrize(
    ("named", "count", "expected"),
    [("", 3, ["0", "1", "2"]), ("3, GPU-ab", 2, ["3", "GPU-ab"]), ("2,-1,0", 1, ["2"])],
)
def test_the_visible_gpus(monkeypatch, named, count, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", named)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    assert node.visible_gpus() == expected


@pytest.mark.parametrize(
    ("gpus", "status", "summary"),
    [
        (["0", "0"], 0, "2 of 2 GPUs passed."),
        (["0", "3"], 3, "1 of 2 GPUs passed. Not checked: GPU 3."),
        (["3", "0", "1", "139"], 1, "1 of 4 GPUs passed. Failed: GPU 1, 139. Not checked: GPU 3."),
    ],
)
def test_the_worst_gpu_decides(capsys, gpus, status, summary):
    exit_with_its_name = "echo row; echo cause >&2; exit $CUDA_VISIBLE_DEVICES"
    assert verify.run_on_each(gpus, ["sh", "-c", exit_with_its_name]) == status
    out, errors = capsys.readouterr()
    assert out == "".join(f"GPU {gpu}:\nrow\n\n" for gpu in gpus) + f"{summary}\n"
    assert errors == "".join(f"GPU {gpu}: cause\n" for gpu in gpus)


def test_each_gpu_gets_the_command(monkeypatch, capsys):
    """No machine has the second one."""
    first = node.visible_gpus()[0] if ON_GPU else "98"
    monkeypatch.setattr(node, "visible_gpus", lambda: [first, "99"])
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    assert cli.main(["verify", "scale_refresh"]) == 3
    out, errors = capsys.readouterr()
    assert f"{int(ON_GPU)} of 2 GPUs passed" in out
    assert {*re.findall(r"^(\w+) .* ok$", out, re.M)} == ({"scale_refresh"} if ON_GPU else set())
    assert "GPU 99: vllm-graft: no usable NVIDIA GPU" in errors


def test_every_feature_passes_on_a_cold_cache(tmp_path):
    result = run_verify(TRITON_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0
    features = Project().contents().features
    assert all(runner.checks_of(features).values())
    assert {*re.findall(r"^(\w+) .* ok$", result.stdout, re.M)} == {*features}
    assert bool(re.search(r"\dx  ok", result.stdout)) == ON_GPU


# The file, its right and wrong text, and what `verify` must then call wrong.
FAULTS = {
    "recoverssm": [
        ("recoverssm/gdn/ops/verify.py", ">= s, output", "> s, output", "outputs"),
        ("recoverssm/ops/commit.py", "tl.fma(state, decay,", "tl.fma(state, 1.0,", "SSM states"),
        ("recoverssm/ops/commit.py", "(accepted - 1) *", "0 *", "conv states"),
    ],
    "fish_kvcache": [
        ("fish_kvcache/ops/decode.py", "[:, None] < visible", "[:, None] <= visible", "outputs"),
    ],
    "dotcache": [
        ("dotcache/ops/read_codes.py", "(mean_dots) +", "(-mean_dots) +", "outputs"),
        ("dotcache/ops/encode.py", "c1 << 4 | c2 << 8", "c2 << 4 | c1 << 8", "encod"),
        ("dotcache/ops/dequantize.py", "x3) / gain", "x3) * gain", "prefill context"),
    ],
}


@pytest.mark.parametrize(
    ("feature", "path", "right", "wrong", "fault"),
    [
        pytest.param(feature, *fault, marks=pytest.mark.slow if index else ())
        for feature, faults in FAULTS.items()
        for index, fault in enumerate(faults)
    ],
)
def test_a_broken_kernel_is_caught(monkeypatch, tmp_path, feature, path, right, wrong, fault):
    file = shutil.copytree(Path(vllm_overlay.__file__).parent, tmp_path / "vllm_overlay") / path
    assert file.read_text().count(right) == 1
    file.write_text(file.read_text().replace(right, wrong))
    monkeypatch.syspath_prepend(tmp_path)
    result = run_verify(feature)
    assert result.returncode == 1
    assert f"FAILED: wrong {fault}" in result.stdout


class Copy(Trial):
    def __init__(self, device, value=1.0):
        self.values = torch.tensor([[1.0], [value]], device=device)

    def compare(self):
        return [Gap.between("values", self.values, torch.ones_like(self.values), 1e-3)]


def test_a_nan_and_a_crash_fail_and_the_rest_still_run(device, capsys):
    checks = [Check("nan", lambda d: Copy(d, torch.nan)), Check("crash", lambda d: Copy(d, "x"))]
    checks += [Check("right", Copy), Check("future", Copy, least_capability=999)]
    assert not runner.run({"own": checks, "bare": []}, device)
    results = [line.split("  ")[-1] for line in capsys.readouterr().out.splitlines()[1:]]
    assert results[0] == "FAILED: wrong values" and results[1].startswith("FAILED: ")
    assert results[2:5] == ["ok", "skipped: not for this GPU", "skipped: it has no checks"]
    assert results[5].startswith("1 of 3 checks passed")
    assert not runner.run({"bare": []}, device)


def test_the_version(capsys):
    assert cli.main(["--version"]) == 0
    assert capsys.readouterr().out == f"{metadata.version('vllm')}\n"
    with pytest.raises(SystemExit, match="2"):
        cli.main([])
    assert "name a command: info" in capsys.readouterr().err
