"""`vllm-graft plan`, on the real engine code. One process plans for several tests."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from harness import MODELS, model_folder
from harness.engine import child_environment
from harness.real_configs import FAMILIES, Family
from vllm_overlay.cli import main as cli
from vllm_overlay.cli import plan as command
from vllm_overlay.cli.compare.sides import sides
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.stock import for_stock
from vllm_overlay.cli.isolation import isolated
from vllm_overlay.cli.plan import cards, report
from vllm_overlay.cli.plan.process import make_plans
from vllm_overlay.cli.plan.results import PlanError, Query

FISH, RECOVERSSM = ["--attention-backend", "FISH_KVCACHE"], ["--use-replayssm"]
MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']
NGRAMS = ["--speculative-config", '{"method": "ngram_gpu", "num_speculative_tokens": 3}']
FP8 = ["--kv-cache-dtype", "fp8"]
NIXL = ["--kv-transfer-config", '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}']
FRONT_END = shlex.split(
    "--chat-template missing.jinja --reasoning-parser-plugin missing.py --reasoning-parser mine "
    "--reasoning-config.reasoning_parser qwen3 --enable-auto-tool-choice --tool-call-parser hermes"
)
QUOTED = ["--served-model-name", "it's mine", "--port", "8123"]
GIB = 2**30
PRODUCTION = """api-key: MADEUP-key
hf_token: hf_MADEUP
attention-backend: FISH_KVCACHE
max-model-len: 2048
"""
SECRET_FLAGS = {
    "API_KEY": ("--api_key", "MADEUP one"),
    "API_KEY_2": ("", "MADEUP'two"),
    "HF_TOK": ("--hf-tok=", "-MADEUP"),
    "WATERMARK_CONFIG_KEY": ("--watermark-config.key", "918273645"),
    "ADDITIONAL_CONFIG": ("--additional-config", '{"db": "redis://:MADEUP@127.0.0.1"}'),
}


def planned(card, **requests):
    return dict(zip(requests, make_plans([*requests.values()], cards.find(card)), strict=True))


def ask(model, flags=(), offers=False, **options):
    flags = shlex.split(flags) if isinstance(flags, str) else [*flags]
    return Query(str(MODELS / model), flags, offers=offers, **options)


def secret_words():
    pairs = (([f + v] if f[-1:] in "=" else [f, v]) for f, v in SECRET_FLAGS.values())
    return [word for pair in pairs for word in pair]


def assessment(plan, title):
    (found,) = (found for found in plan.assessments if found.title == title)
    return found


def names(layers):
    return [int(re.search(r"\d+", layer.name)[0]) for layer in layers if not layer.drafts]


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    small_heads = model_folder(folder, "qwen3", head_dim=80)
    (config := folder / "production.yaml").write_text(PRODUCTION, "utf-8-sig", newline="\r\n")
    wrong = {"kv_role": "kv_both", "kv_port": {"secret_key": "MADEUP" * 20}}
    return planned(
        "H100",
        hybrid=ask("qwen3_5", [*MTP, *QUOTED, *FP8], offers=True),
        ngrams=ask("qwen3_5", [*NGRAMS, *FRONT_END]),
        crowded=ask("qwen3_5", "--kv-cache-memory-bytes 2G --max-model-len 4k"),
        connected=ask("qwen3", [*NIXL, "-ac.backend", "FLASH_ATTN"], offers=True),
        ring=ask("qwen3_5", [*MTP, *RECOVERSSM, "--reasoning-parser", "qwen3"]),
        declined=ask("qwen3_5", [*MTP, "--no-use-replayssm"]),
        no_ring=ask("qwen3_next", [*MTP, *RECOVERSSM]),
        small_heads=ask(small_heads, offers=True),
        too_large=ask("qwen3", "--gpu-memory-utilization 0.005"),
        mistyped=ask(model_folder(folder, "qwen3", hidden_size="big")),
        misspelt=ask("qwen3", "--max-modell-len 9"),
        with_file=ask("qwen3", [f"--config={config}"], offers=True),
        with_secrets=ask("qwen3", secret_words()),
        misspelt_key=ask("qwen3", "--apikey MADEUP"),
        repeated=ask("qwen3", ["--kv-transfer-config", json.dumps(wrong)]),
        refusal_repeats=ask("qwen3", "--hf-overrides.hidden_size redis://:MADEUP@127.0.0.1"),
    )


@pytest.fixture
def run(monkeypatch, capsys, plans):
    """The command, with an answer that the real process has given."""

    def run(case, *arguments):
        monkeypatch.setattr(command, "make_plans", lambda requests, card: [plans[case]])
        try:
            status = cli.main(["plan", "MODEL", "--card", "h100", *arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_each_feature_names_its_layers(plans):
    plan = plans["hybrid"]
    assert names(assessment(plan, "RecoverSSM").takes) == [0, 1, 2]
    for title in ("Fish kvcache", "DotCache k4v4"):
        takes = assessment(plan, title).takes
        assert names(takes) == [3] and [layer.drafts for layer in takes] == [False, True]


def test_the_line_keeps_the_flags_and_adds_only_what_is_lossless(run, plans):
    status, out, _ = run("hybrid")
    line = ["vllm", "serve", str(MODELS / "qwen3_5"), *MTP, *QUOTED, *FP8]
    echo = subprocess.check_output(
        ["sh", "-c", f"printf '%s\\n' {out.splitlines()[-1]}"], text=True
    )
    assert (status, echo.splitlines()) == (0, [*line, *RECOVERSSM])
    offered = [offer.added for offer in plans["hybrid"].offers]
    lossy = [[*RECOVERSSM, FP8[0], f"dotcache_k{bits}v4"] for bits in (8, 4)]
    assert offered == [[*RECOVERSSM, *FISH], *lossy]
    assert "It is lossy." in out and "Estimated: activations" in out


def test_json_has_what_the_text_has(run):
    text, answer = run("hybrid")[1], json.loads(run("hybrid", "--json")[1])
    assert shlex.join(answer["serve"]["command"]) == text.splitlines()[-1]
    assert answer["estimated"] == ["activations", "graphs", "runtime"]
    verdicts = {feature["title"]: feature["verdict"] for feature in answer["features"]}
    assert (verdicts["RecoverSSM"], verdicts["DotCache k4v4"]) == ("used", "offered")
    assert answer["assumed"] == {
        "weights": "bfloat16",
        "cache_types": ["fp8"],
        "backends": ["FLASH_ATTN", "GDN_ATTN"],
    }
    assert "Assumed: bfloat16 weights, a KV cache in fp8, and attention by FLASH_ATTN" in text
    for outcome in (answer["stock"], answer["serve"], *answer["offers"]):
        assert re.search("{tokens:,} .* {requests:,}".format(**outcome["capacity"]), text)


def test_a_feature_is_on_only_where_it_has_gained(plans):
    plan = plans["ngrams"]
    for title, where in (
        ("RecoverSSM", "with ngram_gpu drafts"),
        ("Fish kvcache", "on a bfloat16"),
    ):
        found = assessment(plan, title)
        assert found.verdict == "offered" and f"not been measured {where}" in found.why


def test_what_has_gained_on_an_h200():
    cases = {
        "mamba2": (ask("nemotron_h"), "RecoverSSM", None),
        "gdn": (ask("qwen3_5"), "RecoverSSM", None),
        "short conv": (ask("lfm2"), "RecoverSSM", None),
        "dense": (ask("qwen3", FP8), "Fish kvcache", None),
        "mla": (ask("mla"), "Fish kvcache", None),
        "mla, fp8": (ask("mla", FP8), "Fish kvcache", "against"),
        "drafts": (ask("qwen3_5", [*MTP, *FP8]), "Fish kvcache", "with 32 query rows"),
    }
    plans = planned("H200", **{name: case[0] for name, case in cases.items()})
    for name, (_, title, where) in cases.items():
        found = assessment(plans[name], title)
        assert found.verdict == ("offered" if where else "used"), name
        assert not where or f"not been measured {where}" in found.why
    # Without drafts, upstream's ring costs requests too, and so is not the measure of ours.
    assert plans["gdn"].chosen.stock.capacity == plans["gdn"].stock.capacity


def test_stocks_own_gain_is_recommended_and_is_not_counted_as_ours(run, plans):
    plan = plans["ngrams"]
    assert plan.chosen.added == [*RECOVERSSM, "--additional-config", '{"recoverssm": false}']
    assert plan.chosen.outcome.capacity.requests > 1.2 * plan.stock.capacity.requests
    assert re.search(r"The line to paste .* 1\.00 .* 1\.00\n", run("ngrams")[1])


def test_a_flag_that_the_user_has_turned_off_stays_off(plans):
    assert plans["declined"].chosen.added == []
    assert assessment(plans["declined"], "RecoverSSM").why == "Your flags turn it off."


def test_a_default_that_does_not_fit_is_lowered(run, plans):
    plan, (status, out, _) = plans["crowded"], run("crowded")
    flag, count = shlex.split(out.splitlines()[-1])[-2:]
    assert (status, flag) == (0, "--max-num-seqs")
    assert int(count) < plan.chosen.outcome.capacity.blocks <= 2 * int(count) <= 1024


def test_dotcache_is_offered_with_the_changes_that_it_needs(run, plans):
    offer = json.loads(run("connected", "--json")[1])["offers"][2]
    served = Flags.read(offer["command"][3:]).for_server()
    assert served.kv_cache_dtype == "dotcache_k4v4" and served.attention_config.backend is None
    assert served.kv_transfer_config.kv_connector == "NixlConnector"
    file = served.additional_config["dotcache"]["calibration"]
    assert offer["calibrate"][:3] + offer["calibrate"][4:6] == [
        *("vllm-graft", "dotcache", "calibrate", "--out", file)
    ]


@pytest.mark.parametrize("case", ["hybrid", "ngrams", "connected", "with_file"])
def test_each_line_has_a_row_and_is_compared_with_what_the_user_runs(run, plans, case):
    plan, out = plans[case], run(case)[1]
    lines = [*plan.offers, *[plan.chosen] * (plan.chosen.outcome is not plan.stock)]
    rows = [row for row in out.splitlines() if re.match("  (Offered|The line)", row)]
    assert sorted(int(row[32:].split()[0].replace(",", "")) for row in rows) == sorted(
        line.outcome.capacity.tokens for line in lines
    )
    commands = [line for line in out.splitlines() if line.startswith("vllm-graft compare")]
    for line, text in zip(lines, commands, strict=True):
        words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {text}"], text=True)
        args = cli._parse(words.splitlines()[1:])
        stock, ours = sides(args, Flags.read(args.engine_flags), {}).values()
        today, served = (Flags.read(w) for w in (plan.query.flags, report.command(plan, line)[3:]))
        assert stock.flags == isolated(for_stock(today))[0]
        assert ours.flags.for_server() == isolated(served)[0].for_server()


def test_records_and_rings_count(plans):
    """1,024 requests, 3 layers, and a ring of 19 records, each a key and an update in fp32.

    Each ring also has a conv state of three tokens.
    """
    found, config = assessment(plans["hybrid"], "RecoverSSM"), MODELS / "qwen3_5/config.json"
    sizes = json.loads(config.read_text())
    record = 128 * (2 * sizes["linear_num_key_heads"] + 4 * sizes["linear_num_value_heads"])
    extra = found.outcome.memory.buffers - found.stock.memory.buffers
    conv = 3 * 2 * 128 * (2 * sizes["linear_num_key_heads"] + sizes["linear_num_value_heads"])
    assert extra == pytest.approx(1024 * 3 * (19 * record + conv), rel=0.05)
    assert found.outcome.capacity.requests > found.stock.capacity.requests


def test_stock_has_upstreams_ring_wherever_that_serves(run, plans):
    assert assessment(plans["hybrid"], "RecoverSSM").stock.replays
    assert "Stock with ReplaySSM" in run("hybrid")[1]
    assert plans["ring"].stock_flags[-3:] == [
        *RECOVERSSM,
        "--additional-config",
        '{"recoverssm": false}',
    ]
    assert plans["ring"].stock.replays and not plans["ring"].stock.taken_by("recoverssm")
    assert plans["no_ring"].stock_flags == MTP


def test_refusals_have_the_reasons_of_the_engine(run, plans):
    plan = plans["small_heads"]
    assert {found.verdict for found in plan.assessments[:-1]} == {"refused"}
    assert "the head size is not one of" in assessment(plan, "Fish kvcache").why
    assert "head size 80" in assessment(plan, "DotCache k4v4").why
    assert (plan.chosen.added, run("small_heads")[0]) == ([], 0)
    assert [(offer.title, offer.added) for offer in plan.offers] == [("FP8 cache", FP8)]


@pytest.mark.parametrize(
    ("case", "status", "words"),
    [
        ("too_large", 1, "does not fit on 1 x NVIDIA H100.*--tensor-parallel-size"),
        ("mistyped", 1, "vLLM refuses .*'hidden_size' expected int"),
        ("misspelt", 2, "unrecognized arguments: --max-modell-len"),
        ("misspelt_key", 2, "unrecognized arguments: --apikey"),
        ("repeated", 2, "(?s)--kv-transfer-config.*kv_port"),
        ("refusal_repeats", 1, "vLLM refuses .*hidden_size.*HIDDEN"),
    ],
)
def test_errors(run, case, status, words):
    result, out, errors = run(case)
    assert result == status and re.search(words, errors) and "Traceback" not in errors
    assert "\nvllm serve" not in out and "MADEUP" not in out + errors


def test_every_line_keeps_the_config_file(run, plans):
    """vLLM would not read the file after `=`. An offer overrides what it cannot drop."""
    plan, (status, out, _) = plans["with_file"], run("with_file")
    assert status == 0 and "MADEUP" not in out + run("with_file", "--json")[1]
    assert plan.stock.capacity.max_model_len == 2048
    lines = [shlex.split(line)[3:] for line in out.splitlines() if line.startswith("vllm serve")]
    config = plan.query.flags[0].split("=", 1)
    lossy = [[FISH[0], "auto", "--kv-cache-dtype", f"dotcache_k{bits}v4"] for bits in (8, 4)]
    assert lines == [[*config, *added] for added in (*lossy, FP8, [])]


def test_variables_stand_for_secrets_in_a_line_that_works(run, tmp_path):
    out, as_json = run("with_secrets")[1], run("with_secrets", "--json")[1]
    assert not re.search("MADEUP|918273645", out + as_json)
    answer = json.loads(as_json)
    assert answer["variables"] == [*SECRET_FLAGS] and ", ".join(SECRET_FLAGS) in out
    (tmp_path / "vllm").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"")
    (tmp_path / "vllm").chmod(0o755)
    unset = {"PATH": f"{tmp_path}:{os.defpath}"}
    exported = unset | {name: value for name, (_, value) in SECRET_FLAGS.items()}
    for line in (["sh", "-c", out.splitlines()[-1]], answer["serve"]["command"]):
        words = subprocess.check_output(line, env=exported, text=True).splitlines()
        assert words == ["serve", str(MODELS / "qwen3"), *secret_words()]
        refused = subprocess.run(line, env=unset, capture_output=True, text=True)
        assert refused.returncode and not refused.stdout and "API_KEY" in refused.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_killed_plan_leaves_nothing_and_has_saved_no_secret(tmp_path, number):
    words = [sys.executable, "-P", "-m", "vllm_overlay.cli", "plan", MODELS / "qwen3"]
    process = psutil.Popen(
        [*words, "--card", "H100", "--api-key", "MADEUP"], stderr=subprocess.PIPE,
        env=child_environment({"TMPDIR": str(tmp_path)}),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )  # fmt: skip

    def soon(condition):
        return any(condition() or time.sleep(0.05) for _ in range(200))

    def has_ended(child):
        return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE

    assert soon(lambda: any("dry_run" in " ".join(c.cmdline()) for c in process.children()))
    time.sleep(0.2)
    children, (folder,) = process.children(), tmp_path.glob("graft-plan-*")
    assert not any("MADEUP" in " ".join(child.cmdline()) for child in children)
    files = (path for path in folder.rglob("*") if path.is_file())
    assert not any(b"MADEUP" in path.read_bytes() for path in files)
    process.send_signal(number)
    assert soon(lambda: all(map(has_ended, children)) and not folder.exists())
    assert process.communicate()[1] == b"" and process.returncode in (-number, 128 + number)


@pytest.mark.parametrize(
    ("contents", "name", "words"),
    [
        (b'{"model_type": "qwen3",', "", "config.json must be JSON.* line 1 column 24"),
        ("{}".encode("utf-8-sig"), "", "plain UTF-8: Unexpected UTF-8 BOM"),
        ("{}".encode("utf-16"), "", "plain UTF-8"),
        (b"[1]", "", "must hold a JSON object"),
        (b"{}", "config.json", "is not a folder"),
        (b"{}", "missing", "is not a folder"),
    ],
)
def test_a_bad_model(tmp_path, capsys, contents, name, words):
    (tmp_path / "config.json").write_bytes(contents)
    assert cli.main(["plan", str(tmp_path / name), "--card", "H100"]) == 1
    assert re.search(words, capsys.readouterr().err)


def test_added_flags_raises_if_the_engine_would_not_start(monkeypatch, plans):
    monkeypatch.setattr(command, "make_plans", lambda requests, _: [plans[requests[0].model]])
    assert command.added_flags("hybrid", []) == RECOVERSSM
    with pytest.raises(PlanError, match="does not fit"):
        command.added_flags("too_large", [])


def test_cards(capsys):
    assert (
        cards.find("a100_80gb") == cards.find("NVIDIA A100-SXM4-80GB") == cards.CARDS["A100-80GB"]
    )
    assert cards.find("h100:40") == replace(cards.CARDS["H100"], gib=40)
    assert cards.find("A100").gib > 79 and cards.find("gb200").capability == (10, 0)
    assert cards.find("sm_103:268") == replace(cards.CARDS["B300"], name="sm_103", gib=268)
    for card, words in (("V100", ", ".join(cards.CARDS)), ("H100:nan", "needs a size")):
        with pytest.raises(SystemExit, match="2"):
            cli.main(["plan", "MODEL", "--card", card])
        assert words in capsys.readouterr().err


@pytest.mark.parametrize(("text", "tokens"), [("128k", 128000), ("128K", 2**17), ("1.5m", 1500000)])
def test_a_context_is_written_as_for_vllm(text, tokens):
    assert cli._parse(["plan", "MODEL", "--context", text]).context == tokens
    assert Flags.read(["--max-model-len", text]).for_server().max_model_len == tokens


def test_the_default_card(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert cards.find(None) == cards.CARDS["H100"]
    tool = tmp_path / "nvidia-smi"
    tool.write_text('#!/bin/sh\n[ "$3" = --id=3 ] && echo "NVIDIA L4, 8.9, 23034, 470"')
    tool.chmod(0o755)
    assert cards.find(None) == replace(cards.CARDS["L4"], gib=22.04)
    tool.write_text('#!/bin/sh\necho "NVIDIA GB10, 12.1, [N/A], [N/A]"')
    with pytest.raises(PlanError, match="Name a --card"):
        cards.find(None)


def test_help_imports_neither_torch_nor_vllm():
    words = [sys.executable, "-P", "-X", "importtime", "-m", "vllm_overlay.cli", "plan", "--help"]
    result = subprocess.run(words, env=child_environment(), capture_output=True, text=True)
    assert "H200" in result.stdout and not re.search(r"\| +(torch|vllm)$", result.stderr, re.M)


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    folder = tmp_path_factory.mktemp("more")
    llama = FAMILIES["Llama 3 8B"]
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    packed = replace(llama, settings=llama.settings | {"quantization_config": awq})
    (folder / "serve.yaml").write_text("kv-cache-dtype: dotcache_k4v4\nmax-model-len: 4096\n")
    model, images = llama.save(folder / "llama"), FAMILIES["Gemma 3 27B"].save(folder / "gemma")
    return planned(
        "A100-80GB",
        whole=ask(model),
        tensor=ask(model, "-tp 2"),
        pipeline=ask(model, "-pp 2"),
        uneven=ask(model, "-tp 3"),
        packed=ask(packed.save(folder / "awq")),
        online=ask(model, "--quantization fp8 --kv-cache-dtype fp8"),
        offloaded=ask(model, "--cpu-offload-gb 4"),
        images=ask(images, "--max-model-len 8192"),
        text=ask(images, "--max-model-len 8192 --language-model-only"),
        only_lossy=ask(model, "--gpu-memory-utilization 0.35", offers=True),
        auto=ask(model, "--gpu-memory-utilization 0.35 --max-model-len auto"),
        oversized=ask("qwen3", f"--kv-cache-memory-bytes {80 * GIB}"),
        from_file=ask("qwen3", ["--config", str(folder / "serve.yaml")]),
        named=ask("qwen3", "--attention-backend TRITON_ATTN", offers=True),
        typed=ask("qwen3", "--kv_cache_dtype=bfloat16 --seed 1", offers=True),
        no_drafts=ask("qwen3_5", offers=True),
        drafts=ask("qwen3_5", MTP),
        together=ask(
            "qwen3",
            "--kv-cache-dtype dotcache_k4v4 --kv-cache-dtype-skip-layers 0 3",
            measured_only=False,
        ),
        refused=ask("mla", "--kv-cache-dtype dotcache_k4v4"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("card", ["A100-80GB", "H200", "B200"])
@pytest.mark.parametrize("skips", ["", "--kv-cache-dtype-skip-layers sliding_window"])
def test_dotcache_beside_windows_whose_backend_has_only_large_blocks(tmp_path, card, skips):
    """Gemma 4 31B's heads. With images, a B200's backend has no block of under 64 tokens."""
    text = {"num_attention_heads": 32, "num_key_value_heads": 16, "num_hidden_layers": 6}
    text |= {"num_global_key_value_heads": 4, "attention_k_eq_v": True}
    text |= {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
    settings = {"text_config": text, "vision_config": {"num_hidden_layers": 1}}
    model = Family("gemma4", "Gemma4ForConditionalGeneration", settings).save(tmp_path)
    flags = f"--max-model-len 32768 {skips}"
    (plan,) = planned(card, plan=ask(model, flags, offers=True)).values()
    assert names(assessment(plan, "DotCache k4v4").takes) == ([5] if skips else [*range(6)])


@pytest.mark.slow
def test_real_models_whose_lines_need_more(tmp_path):
    """DeepSeek V4's layers make CUDA streams. On Nemotron, stock takes --use-replayssm too."""
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
    settings = {"quantization_config": quantization | {"weight_block_size": [128, 128]}}
    deepseek = Family("deepseek_v4", "DeepseekV4ForCausalLM", settings).save(tmp_path / "deepseek")
    nemotron = FAMILIES["Nemotron-H 8B"].save(tmp_path / "nemotron")
    gemma = FAMILIES["Gemma 3 27B"].save(tmp_path / "gemma")
    plans = planned(
        "H200",
        streams=ask(deepseek, "-tp 4 --kv-cache-dtype fp8 --block-size 256"),
        ring=ask(nemotron, [*NGRAMS, *RECOVERSSM]),
        windows=ask(gemma, FP8, offers=True),
    )
    assert plans["streams"].chosen.outcome.capacity.tokens > 2**20
    assert plans["ring"].stock.replays and plans["ring"].chosen.outcome.taken_by("recoverssm")
    found = assessment(plans["windows"], "DotCache k4v4")
    assert found.outcome.capacity.tokens > 1.7 * found.stock.capacity.tokens


@pytest.mark.slow
class TestMore:
    def test_weights(self, more):
        """Llama 3 8B has 8,030,261,248 parameters, 2 x 128256 x 4096 of them outside its layers."""
        whole, outside = 2 * 8_030_261_248, 4 * 128256 * 4096
        expected = {
            "whole": whole,
            "tensor": whole / 2,
            "pipeline": whole / 2,
            "packed": outside + (whole - outside) * (4 + 20 / 128) / 16,
            "online": outside + (whole - outside) / 2,
            "offloaded": whole - 4 * GIB,
        }
        weights = {case: more[case].stock.memory.weights for case in expected}
        assert weights == pytest.approx(expected, rel=0.002)

    @pytest.mark.parametrize("case", ["tensor", "pipeline"])
    def test_two_gpus_hold_half_of_each_token(self, more, case):
        stock = more[case].stock
        assert (stock.gpus, names(assessment(more[case], "Fish kvcache").takes)) == (
            2,
            [*range(32)],
        )
        a_token = 32 * 8 * 128 * 2 * 2
        assert stock.capacity.tokens == pytest.approx(stock.memory.cache / (a_token / 2), rel=0.001)

    def test_ranks_that_do_not_divide_the_heads(self, more):
        assert "divisible by tensor parallel size (3)" in str(more["uneven"])

    def test_an_image_encoder_counts(self, more):
        images, text = (more[case].stock for case in ("images", "text"))
        assert images.memory.weights - text.memory.weights == pytest.approx(0.78 * GIB, rel=0.05)
        assert images.capacity.tokens < text.capacity.tokens

    def test_an_fp8_cache_on_ampere(self, more):
        assert {layer.backend for layer in more["online"].stock.layers} == {"FLASHINFER"}
        assert more["online"].chosen.added == []
        assert len(assessment(more["online"], "Scale refresh").takes) == 32

    def test_a_context_that_fits_only_a_lossy_cache(self, more):
        plan = more["only_lossy"]
        assert plan.chosen.outcome.lacks_room and report.as_json(plan)["serve"]["command"] is None
        assert [offer.title for offer in plan.offers] == [
            *("DotCache k8v4", "DotCache k4v4", "FP8 cache", "Shorter limit")
        ]
        assert 65536 < more["auto"].chosen.outcome.capacity.max_model_len < 131072

    def test_a_cache_larger_than_the_card(self, more):
        assert "GiB more memory" in report.failure(more["oversized"])

    def test_a_lossy_cache_from_a_config_file(self, more):
        plan = more["from_file"]
        assert assessment(plan, "DotCache k4v4").verdict == "used"
        assert plan.chosen.outcome.capacity.tokens > 3.5 * plan.stock.capacity.tokens
        assert report.command(plan, plan.chosen)[3] == "--config"

    def test_what_the_user_has_chosen_stays(self, more):
        assert more["named"].chosen.added == []
        assert (more["named"].offers[0].kept, more["named"].offers[0].added) == ([], FISH)
        assert [offer.kept for offer in more["typed"].offers[1:]] == [["--seed", "1"]] * 3
        assert more["no_drafts"].chosen.added == []
        assert more["no_drafts"].offers[0].added == RECOVERSSM

    def test_two_features_share_the_layers(self, more):
        fish, lossy = (assessment(more["together"], t) for t in ("Fish kvcache", "DotCache k4v4"))
        assert (names(fish.takes), names(lossy.takes)) == ([0, 3], [1, 2])
        assert more["together"].chosen.added == FISH

    def test_flags_that_a_feature_refuses(self, more):
        assert "refuses these flags: DotCache does not support MLA" in report.failure(
            more["refused"]
        )

    def test_nothing_is_turned_on_where_we_have_not_run(self, more):
        found = assessment(more["drafts"], "RecoverSSM")
        assert found.verdict == "offered" and "not been measured on this card" in found.why
        assert not more["drafts"].chosen.outcome.taken_by("recoverssm")

    def test_the_command_on_a_hub_name(self, tmp_path):
        """From the hub's cache, which has only the config. Nothing is left behind."""
        repository, commit = tmp_path / "hub/models--org--model", "0" * 40
        shutil.copytree(MODELS / "qwen3", repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        variables = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
        environment = child_environment(variables | {"TMPDIR": str(tmp_path), "VLLM_PLUGINS": ""})
        words = [sys.executable, "-P", "-m", "vllm_overlay.cli", "plan", "org/model", "--json"]
        result = subprocess.run([*words, "-tp", "2"], env=environment, capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")
        line = json.loads(result.stdout)["serve"]["command"]
        assert line == ["vllm", "serve", "org/model", "-tp", "2"]
        assert not [name for name in os.listdir(tmp_path) if name.startswith("graft-plan")]
