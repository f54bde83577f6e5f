"""Which flags stock gets, by what the features declare."""

import shlex
from pathlib import Path

import pytest
import yaml

from vllm_overlay.cli.features import features
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.stock import for_stock, with_upstream_mode

MTP = """--speculative-config '{"method": "mtp"}'"""


def flags(line):
    return Flags.read(shlex.split(line))


def test_every_declared_variant_is_taken_from_stock():
    assert [*features()] == ["recoverssm", "fish_kvcache", "dotcache", "scale_refresh"]
    for words in (words for each in features().values() for words in each.variants.values()):
        assert for_stock(flags(MTP) | Flags.read(words)) == flags(MTP)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        ("-tp 2 --attention-backend FISH_KVCACHE --max-model-len -1", "-tp 2 --max-model-len -1"),
        ("--attention_backend=fish_kvcache --kv-cache-dtype fp8", "--kv-cache-dtype fp8"),
        ("--attention-b FISH_KVCACHE -O3", "--optimization-level 3"),
        (
            "-ac.backend FISH_KVCACHE -ac.flash_attn_version 3",
            """-ac '{"flash_attn_version": 3}'""",
        ),
        ("""--attention-config='{"backend": "FISH_KVCACHE"}'""", ""),
        ("--kv-cache-dtype dotcache_k4v4 --kv-cache-dtype-skip-layers 0 1 --seed 1", "--seed 1"),
        (
            """--kv-cache-dtype=dotcache_k8v4 --additional-config '{"dotcache": {}, "a": 1}'""",
            """--additional-config '{"a": 1}'""",
        ),
        (f"--use-replayssm {MTP}", MTP),
        ("--spec-method mtp --use-replayssm", "--spec-method mtp"),
        ("--use-replayssm -sc.method mtp", """-sc '{"method": "mtp"}'"""),
        ("--kv-cache-dtype fp8 --kv-cache-dtype dotcache_k4v4", "--kv-cache-dtype fp8"),
        ("--additional-config.dotcache.shadow true", ""),
        (
            """-sc '{"model": "/dotcache/d", "attention_backend": "FISH_KVCACHE"}'""",
            """-sc '{"model": "/dotcache/d"}'""",
        ),
        ("-sc.model dotcache -sc.kv_cache_dtype dotcache_k4v4", """-sc '{"model": "dotcache"}'"""),
    ],
)
def test_stock_gets_all_but_the_features(ours, stock):
    assert for_stock(flags(ours)).words() == shlex.split(stock)


@pytest.mark.parametrize(
    "line",
    [
        """--use-replayssm --additional-config '{"recoverssm": false}'""",
        "--attention-backend TRITON_ATTN --kv-cache-dtype fp8 --seed -1",
        """--additional-config '{"log": "/dotcache/x"}'""",
        f"--no-use-replayssm {MTP}",
        "--kv-cache-dtype fp8 --kv-cache-dtype-skip-layers 0",
        "--served-model-name dotcache --additional-config {}",
        """--speculative-config '{"method": "draft_model", "model": "dotcache_draft"}'""",
    ],
)
def test_upstreams_own_flags_name_no_feature(line):
    assert for_stock(flags(line)) == flags(line)


@pytest.mark.parametrize("line", ["--additional-config.a 1", """--additional_config='{"a": 1}'"""])
def test_the_switch_joins_the_users_additional_config(line):
    ring = with_upstream_mode(flags(f"{MTP} {line}"), features()["recoverssm"])
    parsed = ring.for_server()
    assert parsed.use_replayssm and parsed.additional_config == {"a": 1, "recoverssm": False}
    assert for_stock(ring) == ring


def test_the_manuals_manifest_turns_a_feature_on():
    page = (Path(__file__).parents[2] / "docs/deploying.md").read_text()
    pod = yaml.safe_load(page.split("```yaml")[1].split("```")[0])["spec"]["template"]["spec"]
    (server,) = pod["containers"]
    parsed = Flags.read(server["args"][1:]).for_server()
    assert parsed.kv_cache_dtype in features()["dotcache"].cache_types
    assert parsed.additional_config["dotcache"]["calibration"].startswith("/models/")
    assert {each["name"] for each in server["volumeMounts"]} == {v["name"] for v in pod["volumes"]}
