"""No command shows a secret, however it is spelt and whatever goes wrong. Ours all hold MADEUP."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from harness.serving import with_tokenizer
from vllm_overlay.cli import main as cli
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.words import normalized
from vllm_overlay.cli.secrets import Secrets, with_hidden, with_variables
from vllm_overlay.cli.serving.processes import ProcessGroup
from vllm_overlay.cli.serving.redaction import redacted_output

LOADER = "--model-loader-extra-config"
SPELLINGS = [
    "--api-key MADEUP1 MADEUP2",
    "--api_key=-MADEUP",
    "--api-k MADEUP",
    "--hf-t=MADEUP",
    "--hf_token MADEUP",
    f"""{LOADER} '{{"tensorizer_config": {{"s3_secret_access_key": "MADEUP"}}}}'""",
    f"""{LOADER}='{{"s3_access_key_id": "MADEUP", "sessionToken": "MADEUP2"}}'""",
    f"{LOADER}.s3_secret_access_key -MADEUP.x",
    "--model_loader_e.credentials.user=MADEUP",
    f"{LOADER}.api_keys+ MADEUP",
    f"{LOADER}.tensorizer_uri 'https://127.0.0.1/m?X-Amz-Signature=MADEUP&a=1'",
    f"{LOADER}.store 'AccountName=a;AccountKey=MADEUP=='",
    """--kv-transfer-config.kv_connector_extra_config '{"tiers": [{"secret_key": "MADEUP"}]}'""",
    "--model-share-config.token MADEUP",
    "-sc.draft_load_config.model_loader_extra_config.password MADEUP",
    "--otlp-traces-endpoint https://me:MAD/MADEUP@127.0.0.1",
    """--additional-config '{"headers": {"X-Mine": "MADEUP"}}'""",
]


@pytest.mark.parametrize("line", SPELLINGS)
def test_every_spelling_is_found(line):
    words = normalized(shlex.split(line))
    shown = [with_hidden(words), with_variables(words), Flags.read(words).shown()]
    assert "MADEUP" not in f"{shown} {Secrets(words).redact(line)}"


@pytest.mark.parametrize(
    "line",
    [
        "--hf-token --max-num-batched-token 8k --api-server-count 2 --tokenizer org/key",
        """-sc '{"num_speculative_tokens":3}' -cc.pass_config.fuse_norm_quant true""",
        """--hf-overrides '{"classifier_from_token": ["no"], "eos_token": "</s>"}'""",
        "--watermark-config.key_file /run/key --otlp-traces-endpoint http://127.0.0.1:4317",
    ],
)
def test_other_flags_stay_as_they_are(line):
    assert with_hidden(words := shlex.split(line)) == words and not Secrets(words)


def test_a_secret_is_hidden_however_it_is_escaped():
    settings = {"password": "MADEUP'\"\\é\nline 2 MADEUP", "key": 42, "size": 1420}
    secrets = Secrets([LOADER, text := json.dumps(settings)])
    for form in (settings["password"], text, repr(settings), repr(text), json.dumps(text)):
        assert "MADEUP" not in secrets.redact(form)
    assert secrets.redact(text) == '{"password": "HIDDEN", "key": HIDDEN, "size": 1420}'


def test_a_childs_log_never_holds_one(tmp_path):
    """The secret arrives in two writes, and the last line has no end."""
    code = "import os, time; os.write(1, b'a MAD'); time.sleep(0.2); os.write(2, b'EUP-key\\nb')"
    redact = Secrets(["--hf-token", "MADEUP-key"]).redact
    group = ProcessGroup(tmp_path / "log", ["-c", code], redact=redact)
    group.root.wait()
    assert group.read_log() == "a HIDDEN\nb"
    group.close()


def test_nor_does_our_own_output(capfd):
    with redacted_output(Secrets(["--hf-token", "MADEUP"]).redact):
        os.write(1, b"a MADEUP\n")
        subprocess.run([sys.executable, "-c", "exit('b MADEUP')"])
    os.write(1, b"c\n")
    assert capfd.readouterr() == ("a HIDDEN\nc\n", "b HIDDEN\n")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(with_tokenizer("qwen3", tmp_path_factory.mktemp("model")))


@pytest.fixture
def refusal(tmp_path, monkeypatch, capfd, model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # Or calibrate leaves it set.
    (tmp_path / "text.txt").write_text(" ".join(f"t{n}" for n in range(100, 400)))

    def refusal(line):
        try:
            status = cli.main(shlex.split(line.replace("MODEL", model)))
        except SystemExit as stop:
            status = stop.code
        output = "".join(capfd.readouterr())
        assert status in (1, 2) and "MADEUP" not in output and "Traceback" not in output
        return output

    return refusal


COMMANDS = ["plan", "compare --text text.txt", "dotcache calibrate --out f"]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("MODEL --api-key -MADEUP", "Write --api-key=VALUE"),
        ("MODEL --api_key good -hMADEUP", "Write --api_key=VALUE"),
        ("MODEL --hf-token --MADEUP_x", "Write --hf-token=VALUE"),
        ("--api-key MADEUP MODEL", "name the model first"),
        (f"""{LOADER}='{{"key": "MADEUP"}}' MODEL""", "name the model first"),
        ("s3://me:MADEUP@127.0.0.1/model", "holds credentials"),
        ("MODEL --config a.yaml --config=b.yaml", "given twice"),
    ],
)
def test_a_wrong_line(refusal, command, line, message):
    assert message in refusal(f"{command} {line}")


@pytest.mark.parametrize("command", COMMANDS[1:])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--apikey MADEUP", "unrecognized arguments: --apikey"),
        ("--api=MADEUP", "ambiguous option"),
        ("--hf-token=good MADEUP", "a word after --hf-token follows no flag"),
        ("'--api-key MADEUP'", "follows no flag"),
        (f"""{LOADER} '{{"secret_key": "MADEUP",}}'""", LOADER),
        (f"--model-share-config.token.a {'MADEUP' * 20}", "--model-share-config"),
    ],
)
def test_flags_that_vllm_refuses(refusal, command, flags, message):
    assert message in refusal(f"{command} MODEL {flags}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info --api-key MADEUP", "unrecognized arguments: --api-key"),
        ("--api-key MADEUP plan MODEL", "invalid choice"),
        ("dotcache report me:MADEUP@127.0.0.1:1", "holds credentials"),
        (f"{COMMANDS[1]} MODEL --stock-flags '--api-key -MADEUP'", "Write --api-key=VALUE"),
        (f"{COMMANDS[1]} MODEL --our-flags '--api-key -MADEUP'", "Write --api-key=VALUE"),
        (f"{COMMANDS[1]} MODEL --stock-flags '--seed 1 --api=MADEUP'", "ambiguous option"),
    ],
)
def test_other_places_for_one(refusal, line, message):
    assert message in refusal(line)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "holds no flags"),
        (b"# api-key: MADEUP\n", "holds no flags"),
        (b"- --api-key MADEUP\n", "holds no flags"),
        (b"seed: 1\napi-key: *MADEUP\n", "not valid YAML at line 2, column 10"),
        (b"api-key: !MADEUP\n", "not valid YAML"),
        ("api-key: MADEUP".encode("utf-16"), "Save it as UTF-8"),
        (b"api-key: [good, -MADEUP]\n", "starts with a dash"),
        (b"config: other.yaml\n", "names another"),
    ],
)
def test_a_wrong_config_file(refusal, tmp_path, command, contents, message):
    (tmp_path / "serve.yaml").write_bytes(contents)
    assert message in refusal(f"{command} MODEL --config=serve.yaml")
