"""What upstream's worker and connector call. With DotCache off, no kernel of ours is imported."""

import hashlib
from typing import Any

from vllm.config import VllmConfig

from vllm_overlay.dotcache.config import Options, is_on


def fix_statistics(worker: Any) -> None:
    """Once, before any request's page is written."""
    # Upstream's tests warm up workers that have no cache config.
    if hasattr(worker.vllm_config, "cache_config") and is_on(worker.vllm_config):
        from vllm_overlay.dotcache.start_up import set_up

        set_up(worker)


def handshake_factors(vllm_config: VllmConfig) -> dict[str, str]:
    """Peers whose pages differ in statistics or in layout must refuse each other."""
    if not is_on(vllm_config):
        return {}
    options = Options.of(vllm_config)
    assert options.calibration is not None  # A connector without one was refused.
    digest = hashlib.sha256(options.calibration.read_bytes()).hexdigest()
    return {"dotcache": f"{digest} shadow={options.shadow}"}
