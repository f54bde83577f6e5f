"""What shadow mode's report advises."""

from vllm_overlay.dotcache.shadow.report import shadow_report

ERROR = 'vllm:dotcache_shadow_rms_relative_error{{layer="model.layers.{}.attn"}} {}\n'
CACHE = 'vllm:cache_config_info{{cache_dtype="dotcache_k8v4",kv_cache_dtype_skip_layers="{}"}} 1\n'


def report(kept, errors):
    text = CACHE.format(kept) + "".join(ERROR.format(*item) for item in errors.items())
    return shadow_report(text).splitlines()


def test_the_flag_keeps_the_layers_that_are_exact_already():
    lines = report(["10", "sliding_window"], {1: 0.1, 2: 0.5, 3: 0.1})
    assert lines[-1] == "--kv-cache-dtype-skip-layers 2 10 sliding_window"
    assert "Already exact, and so not measured: 10, sliding_window." in lines
    assert report(["0"], {1: 0.1})[-1].endswith("keep no more exact.")


def test_it_gives_the_command_that_decides():
    command = "  vllm-graft compare MODEL --kv-cache-dtype dotcache_k8v4"
    assert command in report([], {0: 0.1})
    assert f"{command} --kv-cache-dtype-skip-layers 0" in report(["0"], {1: 0.1})
