"""What `vllm-graft compare` makes of a command line, before any server starts."""

import argparse
import json
import shlex
import tempfile

import pytest

from harness.serving import with_tokenizer
from vllm_overlay.cli import compare
from vllm_overlay.cli import main as cli
from vllm_overlay.cli.compare import sides, text, workload
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.parser import dataset_parser, serve_parser

WORDS = " ".join(f"t{n}" for n in range(100, 400))
MTP = """--speculative-config '{"method": "mtp"}'"""


def flags(line):
    return Flags.read(shlex.split(line))


def options(line):
    compare.add_arguments(parser := argparse.ArgumentParser())
    args, others = parser.parse_known_args(["model", *shlex.split(line)])
    return args, Flags.read(others)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(with_tokenizer("qwen3", tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def tokenizer(model):
    return text.load_tokenizer(model, flags("").for_server())


def test_a_config_file_and_a_production_line(tmp_path, capsys):
    config = tmp_path / "serve.yaml"
    config.write_text("kv-cache-dtype: dotcache_k4v4\nhost: 127.0.0.2\nmax-num-seqs: 7\n")
    line = f"--config {config} --port 8000 --api-key k --hf-token secret --disable-log-stats"
    args, given = options(f"{line} --stock-flags '--kv-cache-dtype fp8 --max_num_seqs 9'")
    stock, ours = sides.sides(args, given, {"VLLM_API_KEY": "k", "HOME": "here"}).values()
    assert stock.flags.shown() == "--max-num-seqs 9 --hf-token HIDDEN --kv-cache-dtype fp8"
    assert shlex.join(ours.flags.words()) == (
        "--kv-cache-dtype dotcache_k4v4 --max-num-seqs 7 --hf-token secret"
    )
    assert "Leaving out --host, --port, --api-key, --disable-log-stats" in capsys.readouterr().err
    assert "VLLM_API_KEY" not in ours.environment and ours.environment["HOME"] == "here"
    assert stock.environment["VLLM_OMNI_FISH_KVCACHE_ATTN"] == "0"


def test_with_no_feature_named_plan_chooses(monkeypatch):
    added = shlex.split(f"{MTP} --use-replayssm")
    monkeypatch.setattr(sides, "added_flags", lambda model, words: added)
    monkeypatch.setattr(sides, "planned_stock_flags", lambda model, words: words[:-1])
    stock, ours = sides.sides(*options("-tp 2"), {}).values()
    assert (stock.flags.shown(), ours.flags.words()) == (f"-tp 2 {MTP}", ["-tp", "2", *added])
    added.clear()
    with pytest.raises(ValueError, match=r"add --our-flags=.--kv-cache-dtype dotcache_k4v4"):
        sides.sides(*options(""), {})


def test_stock_keeps_its_ring_whatever_its_tuning(monkeypatch):
    ring = lambda model, words: [*words, "--additional-config.recoverssm", "false"]  # noqa: E731
    monkeypatch.setattr(sides, "planned_stock_flags", ring)
    tuning = shlex.quote("""--additional-config '{"a": 1}'""")
    stock, _ = sides.sides(*options(f"{MTP} --use-replayssm --stock-flags={tuning}"), {}).values()
    parsed = stock.flags.for_server()
    assert parsed.use_replayssm and parsed.additional_config == {"a": 1, "recoverssm": False}


def test_no_option_hides_one_of_vllms():
    compare.add_arguments(own := argparse.ArgumentParser(add_help=False))
    served = serve_parser()._option_string_actions.keys()
    assert not served & own._option_string_actions.keys()
    both = vars(serve_parser().parse_args([])).keys() & vars(dataset_parser().parse_args([]))
    assert both == set(workload.SHARED_OPTIONS)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-model-lenn 5", "unrecognized arguments: --max-model-lenn"),
        ("--kv-cache-dtype dotcache", "dotcache_k8v4"),
        ("other-model", "follows no flag"),
        ("--enforce-eager other-model", "follows no flag"),
        ("--config missing.yaml", "missing.yaml"),
        ("--config", "No config file"),
        ("-cc.mode", "dotted flag"),
        ("--nnodes 2", "one machine"),
        ("--stock-flags=--attention-backend=FISH_KVCACHE", "only stock's flags"),
        ("""--stock-flags '-sc "{'""", "Quote them"),
        ("--random-input-len 5", "Add --dataset-name"),
        ("--our-flags=--kv-cache-dtype=auto --kv-cache-dtype auto", "both servers are the same"),
        ("--request-rate 2 --max-concurrency 4", "hide the wait"),
        ("--request-rate 2 --num-prompts 2", "needs --num-prompts 5"),
        ("--min-attainment 0.9", "needs --goodput"),
        ("--only speed --max-kl 0.1", "leaves out what --max-kl"),
        ("--only quality --min-speedup 1", "leaves out what --min-speedup"),
        ("--turns 3", "needs --traffic conversations"),
        ("--traffic conversations --conversations 3", "32 clients need as many"),
        ("--traffic requests --dataset-name random", "for the built-in traffic"),
        ("--num-prompts 40", "need --num-prompts 64"),
        ("--dataset-name random --dataset-path x.json", "reads no --dataset-path"),
        ("--dataset-name sharegpt --dataset-path missing.json", "missing.json does not load"),
        ("--dataset-name timed_trace", "sets its own times"),
        ("--text missing.txt", "missing.txt"),
        ("--text short.txt", "has 2 tokens"),
        ("--text same.txt", "only 1 different tokens"),
        ("--text utf16.txt", "Save it as UTF-8"),
        ("--out .", "not an empty folder"),
        ("--tokenizer ./missing", "give --tokenizer"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(line, message, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("t1 t2")
    (tmp_path / "utf16.txt").write_text("t1 " * 300, encoding="utf-16")
    (tmp_path / "same.txt").write_text("unknown " * 300)
    (tmp_path / "good.txt").write_text(WORDS)
    sound = ["compare", model, "--text", "good.txt", "--kv-cache-dtype=dotcache_k4v4"]
    assert cli.main([*sound, *shlex.split(line)]) == 1
    assert message in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 4


def test_the_built_in_text_fills_the_longest_default_context():
    words = text.read_text(None).split()  # Each is a token or more.
    runs = [tuple(words[at : at + 32]) for at in range(len(words) - 32)]
    assert len(words) > 32768 and len(set(runs)) > 0.97 * len(runs)


def test_a_text_as_windows_saves_it(tmp_path):
    (path := tmp_path / "text.txt").write_bytes("\ufeffone\r\ntwo é\r\n".encode())
    assert text.read_text(path) == "one\ntwo é\n"


def test_a_dataset_of_the_users(tmp_path, tokenizer, capsys):
    rows = [{"prompt": "t5 " * length, "output_tokens": 8} for length in (10, 10, 10, 10, 500)]
    (path := tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    args, given = options(
        f"--dataset-name custom --dataset_path {path} --custom-output-len -1 --skip-chat-template "
        "--max-concurrency 2 --num-prompts 5"
    )
    traffic = workload.fitted(workload.traffic_of(args, given, tokenizer, None), 100)
    assert "Leaving out 1 " in capsys.readouterr().err
    assert traffic.name == "2 clients, 10/8 from custom"
    assert [request.expected_output_len for request, _ in traffic.requests(2, 0)] == [1, 5, 8, 8]
    with pytest.raises(ValueError, match="raise --max-model-len"):
        workload.fitted(traffic, 17)


CHATS = [
    {"conversations": [{"value": f"t{n} " * 9}, {"value": "t7 " * 9}]} for n in range(100, 140)
]
FILES = {
    "sharegpt": ("chats.json", json.dumps(CHATS, indent=1)),
    "custom": ("chats.jsonl", "".join(f'{{"prompt": "t{n} t5"}}\n' for n in range(100, 140))),
}


def load(name, path, tokenizer):
    line = f"--dataset-name {name} --dataset-path {path} --skip-chat-template --num-prompts 9"
    return workload.traffic_of(*options(line), tokenizer, None).samples


@pytest.mark.parametrize("name", FILES)
def test_a_dataset_as_windows_saves_it(name, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (path := tmp_path / FILES[name][0]).write_text(content := FILES[name][1])
    clean = load(name, path, tokenizer)
    path.write_text(content, "utf-8-sig", newline="\r\n")
    assert load(name, path, tokenizer) == clean and len(clean) == 9
    for encoding in ("utf-16", "cp1252"):
        path.write_text(content.replace("t100", "caf\xe9"), encoding)
        with pytest.raises(ValueError) as error:
            load(name, path, tokenizer)
        assert str(error.value) == f"the dataset {path} is not UTF-8 text. Save it as UTF-8."
    assert [*tmp_path.iterdir()] == [path]


def test_a_datasets_error_does_not_hold_its_content(tmp_path, tokenizer):
    row = {"prompt": "t1", "image_files": [{"chat": "private " * 10_000}]}
    (path := tmp_path / "images.jsonl").write_text(json.dumps(row))
    with pytest.raises(ValueError, match="does not load: ValueError: Invalid image") as error:
        load("custom_image", path, tokenizer)
    assert "private" not in str(error.value)


def test_built_in_traffic_is_made_of_the_text(tokenizer):
    words = text.Text.of(None, WORDS, tokenizer)
    traffic = workload.traffic_of(*options("--input-len 100 --output-len 20"), tokenizer, words)
    tokens = {token for request, _ in traffic.requests(32, 0) for token in request.prompt}
    assert tokens == set(range(100, 400))
    assert workload.fitted(traffic, 180) is traffic
    with pytest.raises(ValueError, match="reach 180"):
        workload.fitted(traffic, 179)
