"""`vllm-graft compare` with real servers: on a GPU, or else in the CPU engine."""

import json
import select
import shlex
import signal
import socket
import string
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from huggingface_hub import snapshot_download

from harness.engine import child_environment
from harness.server import Server, as_flags
from harness.serving import with_tokenizer
from support import cpu_plugin
from support.dotcache_models import ON_GPU, Checkpoint
from vllm_overlay.cli.compare.quality import StockAnswers, StockRecall, positions_in
from vllm_overlay.cli.compare.recall import KINDS, Item, RecallText

pytestmark = pytest.mark.slow

ENGINE = {"kv_cache_dtype": "dotcache_k4v4", "enforce_eager": True, "max_model_len": 272}
ENGINE |= {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.02, "max_num_seqs": 16}
if not ON_GPU:
    ENGINE |= cpu_plugin.ENGINE_ARGUMENTS | {"worker_cls": "support.dotcache_worker.QuickWorker"}
    ENGINE |= {"block_size": 16, "distributed_executor_backend": "uni"}


@pytest.fixture
def variables(tmp_path, monkeypatch):
    if ON_GPU:
        return {}
    cpu_plugin.install(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return cpu_plugin.ENVIRONMENT


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(f"t{n}" for n in range(100, 1100)))
    model = Checkpoint(tmp_path, "llama", num_hidden_layers=1, num_key_value_heads=1)
    model.model.lm_head.weight.data *= 8  # As in a trained model, a few tokens are likely.
    model.model.bfloat16().save_pretrained(model.path)
    return with_tokenizer(model.path, tmp_path / "served")


@pytest.fixture
def start(tmp_path, variables):
    started = []

    def start(model, options, **engine):
        command = [sys.executable, "-P", "-m", "vllm_overlay.cli", "compare", model]
        command += [*options.split(), "--out", tmp_path / "out", *as_flags(ENGINE | engine)]
        if (text := tmp_path / "text.txt").exists():
            command += ["--text", text]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        # In a shell's background job, it would inherit that Ctrl-C is ignored.
        pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        started.append(subprocess.Popen(command, env=child_environment(variables), **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def finish(process, folder):
    print(output := process.communicate()[0])
    return output, json.loads((folder / "out" / "results.json").read_text())


def test_conversations_that_outgrow_stocks_cache(start, tiny, tmp_path):
    """Stock's cache holds 256 tokens and ours 896. The histories have about 600."""
    options = "--traffic conversations --max-concurrency 2 --conversations 8 --turns 6"
    options += " --input-len 60 --question-len 2 --output-len 3 --num-prompts 14 --only speed"
    options += " --num-runs 1"
    process = start(tiny, options, kv_cache_memory_bytes=2**16, max_model_len=160)
    output, results = finish(process, tmp_path)
    assert process.returncode == 0 and results["complete"]
    stock, ours = results["servers"].values()
    assert ours["cache_tokens"] > 3 * stock["cache_tokens"]
    assert ours["prefix_hit_rate"] > 0.5 > stock["prefix_hit_rate"]
    assert f"{ours['tokens_per_s'] / stock['tokens_per_s']:.2f}x" in output
    assert "ours, measuring" in output
    assert "<svg" in (tmp_path / "out" / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("traffic", "limit", "status"),
    [
        ("--dataset-name random", "e2el:600000", 0),
        ("--traffic conversations --conversations 3 --turns 2 --question-len 2", "ttft:0.001", 4),
    ],
    ids=["passes", "fails"],
)
def test_a_roll_out_is_decided(start, tiny, tmp_path, traffic, limit, status):
    options = f"{traffic} --request-rate 1 --num-prompts 10 --input-len 40 --output-len 2"
    options += f" --num-runs 2 --goodput {limit} --min-attainment 0.9"
    process = start(tiny, f"{options} --positions 2 --context 32 --max-kl 1", max_model_len=96)
    output, results = finish(process, tmp_path)
    assert process.returncode == status and results["complete"]
    assert [each["passed"] for each in results["limits"]] == [not status, True]
    assert "PASSED --max-kl 1" in output and "median of 2 runs" in output
    stock, ours = (server["runs"] for server in results["servers"].values())
    assert [run["slo_attainment"] for run in (*stock, *ours)] == [not status] * 4
    # The same arrivals, however fast the server is, and others in the next run.
    seconds = [[run["steady_s"] for run in runs] for runs in (stock, ours)]
    assert seconds[0] == pytest.approx(seconds[1], abs=0.2) and seconds[0][0] != seconds[0][1]
    if "dataset" in traffic:
        assert not any(run["prefix_hit_rate"] for run in stock)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_a_signal_stops_the_server_and_keeps_the_figures(start, tiny, tmp_path, number):
    options = "--dataset-name random --input-len 8 --output-len 4 --max-concurrency 2"
    process = start(tiny, f"{options} --num-prompts 5000", max_model_len=24)
    assert any("measuring" in line for line in process.stdout)
    servers = psutil.Process(process.pid).children(recursive=True)
    sockets = [c for server in servers for c in server.net_connections() if c.status == "LISTEN"]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    process.send_signal(number)
    output, results = finish(process, tmp_path)
    assert process.returncode == 128 + number and f"stopped by {number.name}" in output
    assert "Traceback" not in output and "Unclosed" not in output
    assert all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in servers)
    assert results["servers"]["stock"]["cache_tokens"] and not results["complete"]


def test_stocks_figures_outlive_a_server_that_does_not_start(start, tiny, tmp_path, monkeypatch):
    """Its traffic is chats, and the user's proxy takes no connection."""
    options = "--positions 4 --dataset-name random --backend openai-chat --input-len 20"
    options += " --output-len 4 --max-concurrency 2 --num-prompts 10 --num-runs 1"
    wrong = {"additional_config": {"dotcache": {"calibration": "missing.dotcache"}}}
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        process = start(tiny, options, chat_template="{{ messages[0].content }}\n", **wrong)
        output, results = finish(process, tmp_path)
    stock = results["servers"]["stock"]
    assert process.returncode == 1 and stock["kl"] < 0.01
    assert 0 < stock["tokens_per_s"] * stock["steady_s"] < 40
    assert "ours: the server did not start" in output and "missing.dotcache, to exist" in output


def test_a_production_config(start, tiny, tmp_path):
    """Its addresses and its store are this test's own. vLLM logs the additional config."""
    model = tiny.rename(tmp_path / "it's $(mine)")
    (store := tmp_path / "store").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as service:
        address = f"127.0.0.1:{service.getsockname()[1]}"
        settings = {
            "api-key": "MADEUP-key",
            "hf-token": "hf_MADEUP",
            "additional-config": {"plugin": {"password": "MADEUP'\"é", "size": 7}},
            "kv-events-config": {"enable_kv_cache_events": True, "endpoint": f"tcp://{address}"},
            "otlp-traces-endpoint": f"http://user:MADEUP@{address}",
            "kv-transfer-config": {
                "kv_connector": "ExampleConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"shared_storage_path": str(store)},
            },
        }
        (config := tmp_path / "production.yaml").write_text(json.dumps(settings))
        process = start(model, f"--config={config} --only quality --positions 2 --context 64")
        seen, tokens, hosts = set(), set(), set()
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    seen.add(" ".join(child.cmdline()))
                    tokens.add(child.environ().get("HF_TOKEN"))
                    hosts |= {c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"}
            time.sleep(0.2)
        assert not select.select([service], [], [], 0)[0]
    output, results = finish(process, tmp_path)
    assert process.returncode == 0 and results["complete"]
    saved = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert not any("MADEUP" in text for text in (output, *seen, *saved.values()))
    assert any(" serve " in line for line in seen) and "hf_MADEUP" in tokens
    assert all("'password': 'HIDDEN', 'size': 7" in saved[f"{n}.log"] for n in ("stock", "ours"))
    assert hosts == {"127.0.0.1"} and not any(store.iterdir())
    line = next(line for line in output.splitlines() if line.startswith("ours:"))
    assert shlex.split(line)[3] == str(model)


def test_a_damaged_cache_moves_the_figures_but_not_a_prompts_logprobs(tmp_path, variables, tiny):
    damage, tokens = tmp_path / "damage", list(range(100, 164))
    arguments = ENGINE | {"worker_extension_cls": "support.damaged_worker.Extension"}
    arguments |= {"load_format": "auto", "enable_prefix_caching": False}
    with Server(tiny, environment=variables | {"DAMAGE_FILE": str(damage)}, **arguments) as server:

        def prompt_logprobs():
            body = {"prompt": tokens, "prompt_logprobs": 0, "max_tokens": 1}
            return server.post("/v1/completions", body)["choices"][0]["prompt_logprobs"]

        reference = StockAnswers.of(server, positions_in(tokens, [], 64, 8))
        sound, of_prompt = reference.figures(server), prompt_logprobs()
        # Items that the sound model recalls are those that it would write itself.
        body = {"prompt": tokens[:40], "max_tokens": 3, "temperature": 0, "ignore_eos": True}
        answer = server.post("/v1/completions", body | {"return_token_ids": True})
        own = [*tokens[:40], *answer["choices"][0]["token_ids"], 7]
        places = range(40, 41), range(41, 42), range(42, 44)
        recall = StockRecall.of(server, RecallText(own, list(map(Item, KINDS, places))), 1)
        sound |= recall.figures(server)
        damage.touch()
        damaged = reference.figures(server) | recall.figures(server)
        print(sound, damaged)
        assert prompt_logprobs() == of_prompt
    assert sound["kl"] < 0.01 and damaged["kl"] > 1
    assert sound["recall_kl"] < 0.01 and damaged["recall_kl"] > 1
    assert damaged["recalled"] < sound["recalled"] == pytest.approx(2 / 3)
    assert damaged["top1_agreement"] < sound["top1_agreement"] - 0.3
    assert damaged["same_greedy_tokens"] < sound["same_greedy_tokens"]
    assert damaged["perplexity"] != pytest.approx(sound["perplexity"], rel=0.01)


def test_the_built_in_text_has_items_to_recall(start, tiny, tmp_path):
    from tokenizers import Tokenizer, models

    (tmp_path / "text.txt").unlink()
    letters = {letter: index for index, letter in enumerate(string.printable.replace(" ", ""))}
    Tokenizer(models.BPE(letters, [])).save(str(tiny / "tokenizer.json"))
    process = start(tiny, "--only quality --positions 1 --context 896", max_model_len=900)
    output, results = finish(process, tmp_path)
    stock, ours = results["servers"].values()
    assert results["recall"] == {"items": 3, "context": 896} and "items recalled" in output
    assert stock["recall_kl"] < ours["recall_kl"] and stock["recalled"] == 0


def test_a_trained_model(start, tmp_path):
    """It downloads the model. Transformers scores the same positions in float32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from vllm_overlay.cli.compare.text import read_text

    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    count = 64 if ON_GPU else 4
    process = start(Path(model), f"--only quality --positions {count} --context 64")
    _, results = finish(process, tmp_path)
    stock, ours = results["servers"].values()

    tokens = AutoTokenizer.from_pretrained(model).encode(read_text(None))
    positions = positions_in(tokens, [], 64, count)
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        logprobs = exact(torch.tensor([positions[0].sequence])).logits[0].log_softmax(-1)
    mean = torch.stack([logprobs[p.index - 1, p.token] for p in positions]).mean()
    assert stock["perplexity"] == pytest.approx(mean.neg().exp().item(), rel=0.1)
    assert stock["kl"] < ours["kl"] < 0.1 and results["quality"]["covered"] > 0.5
