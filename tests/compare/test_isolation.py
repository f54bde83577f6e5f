"""What the servers of `vllm-graft compare` get of a production line. None is started here."""

import argparse
import json
import re
import shlex

import pytest

from vllm_overlay.cli import compare, isolation
from vllm_overlay.cli.compare.sides import sides
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.parser import serve_parser

LOSSY = "--kv-cache-dtype dotcache_k4v4"
HERE = "127.0.0.1:1"


def both(line, **environment):
    compare.add_arguments(parser := argparse.ArgumentParser())
    args, others = parser.parse_known_args(["model", *shlex.split(f"{LOSSY} {line}")])
    return [*sides(args, Flags.read(others), environment).values()]


def connector(name, **extra):
    settings = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return shlex.join(["--kv-transfer-config", json.dumps(settings)])


@pytest.mark.parametrize(
    "line",
    [
        """--kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq"}'""",
        "--kv_events_config.enable_kv_cache_events true --ec-ev.enable_ec_cache_events=true",
        "--ec-transfer-config.ec_connector ECExampleConnector --ec-transfer-config.ec_role ec_both",
        f"--otlp-traces={HERE} --collect-detailed-traces all --tool-server {HERE}",
        f"--model-share-config.peers+ {HERE} --load-format model_share",
        "--load-format MX --model-loader-extra-config.a 1",
        "-dpa 127.0.0.2 -dpp 1 --master-addr 127.0.0.2 -dpb ray --distributed-executor-backend ray",
        "--kv-offloading-backend lmcache --kv-offloading-size 4",
        "--logging-config.pylogging_config_file log.json --watchdog-config.dump_dir dumps",
        "--api-key=-MADEUP --middleware auth.check",
        connector("NixlConnector"),
        connector("ExampleConnector", shared_storage_path="store"),
        connector("MultiConnector", connectors=[{"kv_connector": "MooncakeStoreConnector"}]),
        connector("OffloadingConnector", spec_name="TieringOffloadingSpec"),
        connector("SimpleCPUOffloadConnector", kv_offload_backend="disk", disk_path="store"),
        connector(None, spec_name="FSOffloadingSpec", root_dir="store"),
        "--kv-transfer-config.kv_connector_module_path mine --kv-transfer-config.kv_role kv_both",
    ],
)
def test_neither_server_gets(line, capsys):
    stock, ours = both(f"{line} --stock-flags={shlex.quote(line)}")
    assert (stock.flags.shown(), ours.flags.shown()) == ("", LOSSY)
    note = capsys.readouterr().err.splitlines()[0]
    assert note.startswith("Leaving out -") and "MADEUP" not in note
    assert note.count(", ") + 1 == len(Flags.read(shlex.split(line)).groups)


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        (connector("OffloadingConnector", cpu_bytes_to_use=9), None),
        ("--kv-offloading-size 4 --load-format runai_streamer -dp 2 -dpl 2", None),
        ("--kv-transfer-config.engine_id shared", "--kv-transfer-config '{}'"),
        ("-cc.cache_dir shared -cc.mode 3", """-cc '{"mode": 3}'"""),
        ("--aux-output-config.object_key_prefix shared", "--aux-output-config '{}'"),
        (
            "--engram-config.peer_group_size 2 --engram-config.peer_group_store s",
            "--engram-config '{}'",
        ),
        ("-sc.draft_load_config.load_format mx -sc.model d", """-sc '{"model": "d"}'"""),
    ],
)
def test_both_keep_what_is_their_own(line, kept):
    assert both(line)[0].flags.shown() == (kept or line)


@pytest.mark.parametrize("line", ["--headless", "-n2"])
def test_an_engine_across_machines_is_refused(line):
    with pytest.raises(ValueError, match=r"one machine\. Leave out --"):
        both(line)


@pytest.mark.parametrize(
    ("line", "size"),
    [("-dp 4 -dpl 2 -dph -dpr 2", 2), ("-dp 2 -dpn 0", 1), ("-dp 2 -dpe", 1), ("-dp 2 -dpl 0", 2)],
)
def test_of_a_cluster_this_machines_engines_run(line, size, capsys):
    assert both(line)[0].flags.shown() == f"-dp {size}"
    assert ("data-parallel engines" in capsys.readouterr().err) == ("-dpl 0" not in line)


def test_the_environment():
    shared = ("VLLM_PORT", "VLLM_DP_MASTER_IP", "PROMETHEUS_MULTIPROC_DIR", "OTEL_SERVICE_NAME")
    shared += ("GRAFT_METRICS_ADDRESS",)
    for side in both("", **dict.fromkeys((*shared, "VLLM_HOST_IP", "VLLM_NO_USAGE_STATS"), "0")):
        assert not side.environment.keys() & shared
        assert side.environment["VLLM_HOST_IP"] == "127.0.0.1"
        assert side.environment["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize(
    ("line", "rust"), [("--hf-token MADEUP", "1"), ("--watermark-config.key 918273645", "0")]
)
def test_the_rust_front_end_gets_no_secret_on_its_command_line(line, rust):
    for side in both(line, VLLM_USE_RUST_FRONTEND="1"):
        assert side.environment["VLLM_USE_RUST_FRONTEND"] == rust


@pytest.mark.parametrize("flag", ["--config ", "--config="])
def test_a_config_file_is_read_in_either_spelling(tmp_path, flag):
    config = tmp_path / "serve.yaml"
    config.write_text("api-key: MADEUP\nhf_token: MADEUP\nseed: 3\n", "utf-8-sig", newline="\r\n")
    assert both(f"{flag}{config}")[0].flags.shown() == "--hf-token HIDDEN --seed 3"
    line = shlex.quote(f"{flag}{config} --seed 4")
    assert both(f"--stock-flags {line}")[0].flags.shown() == "--hf-token HIDDEN --seed 3 --seed 4"


def test_each_flag_that_may_reach_out_has_been_judged():
    """A new release of vLLM may add one. Read its source, and leave it out or list it here."""
    harmless = """additional_config attention_config diffusion_config fault_tolerance_config
        generation_config hf_config_path kernel_config model_loader_extra_config pooler_config
        override_generation_config quantization_config reasoning_config speculative_config
        structured_outputs_config watermark_config eplb_config download_dir
        allowed_local_media_path mm_encoder_fp8_scale_path enable_tokenizer_info_endpoint"""
    names = {action.dest for action in serve_parser()._actions}
    judged = {*isolation._LEFT_OUT, *isolation._KEYS_LEFT_OUT, *harmless.split()}
    pattern = r"_(config|port|addr|address|host|url|uri|endpoint|server|path|dir|store)$"
    assert {name for name in names if re.search(pattern, name)} - judged == set()
    assert judged <= names
