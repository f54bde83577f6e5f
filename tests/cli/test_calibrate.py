"""`vllm-graft dotcache calibrate` with the flags of a server that has another cache type."""

import json
import shlex
import subprocess
import sys

import pytest

from harness.engine import child_environment
from harness.server import as_flags
from support import cpu_plugin
from support.dotcache_models import ON_GPU, Checkpoint
from vllm_overlay.cli.dotcache import _engine_flags
from vllm_overlay.dotcache.calibration.file import Calibration

SKIP = "--kv-cache-dtype-skip-layers 0"


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("--seed 1", "--seed 1 --kv-cache-dtype dotcache_k4v4"),
        (f"--kv_cache_dtype=fp8 {SKIP}", "--kv-cache-dtype dotcache_k4v4"),
        (SKIP, f"{SKIP} --kv-cache-dtype dotcache_k4v4"),
        (f"--kv-cache-dtype dotcache_k8v4 {SKIP}", f"--kv-cache-dtype dotcache_k8v4 {SKIP}"),
    ],
)
def test_the_engine_always_has_dotcache(given, used, capsys):
    assert _engine_flags(shlex.split(given)).shown() == f"{used} --enforce-eager"
    assert ("Leaving out --kv-cache-dtype" in capsys.readouterr().err) == ("fp8" in given)


@pytest.mark.slow
def test_a_production_config_gives_a_whole_file(tmp_path, monkeypatch):
    engine = {"max_model_len": 128, "kv_cache_memory_bytes": 2**22, "max_num_seqs": 2}
    engine |= {"gpu_memory_utilization": 0.02, "skip_tokenizer_init": True}
    if not ON_GPU:
        engine |= cpu_plugin.ENGINE_ARGUMENTS | {
            "worker_cls": "support.dotcache_worker.QuickWorker"
        }
        engine |= {"block_size": 64, "distributed_executor_backend": "uni"}
        cpu_plugin.install(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
    settings = {"kv-cache-dtype": "fp8", "port": 1, "api-key": "MADEUP", "hf-token": "hf_MADEUP"}
    settings |= {"tool-call-parser": "hermes", "enable-auto-tool-choice": True}
    settings |= {"reasoning-parser": "qwen3", "attention-backend": "FLASHINFER"}
    (config := tmp_path / "production.yaml").write_text(json.dumps(settings))
    command = [sys.executable, "-P", "-m", "vllm_overlay.cli", "dotcache", "calibrate"]
    command += [Checkpoint(tmp_path, "llama").path, "--out", out := tmp_path / "model.dotcache"]
    result = subprocess.run(
        [*command, f"--config={config}", *as_flags(engine)], text=True, stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT, env=child_environment({} if ON_GPU else cpu_plugin.ENVIRONMENT),
    )  # fmt: skip
    print(result.stdout)
    assert result.returncode == 0 and f"wrote {out}" in result.stdout
    assert "MADEUP" not in result.stdout and len(Calibration.load(out).layers) == 2
