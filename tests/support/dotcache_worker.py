"""The CPU's worker for DotCache's engine tests."""

from support.cpu_worker import InterpretedWorker
from vllm_overlay.dotcache.hooks import calibrate_keys


class QuickWorker(InterpretedWorker):
    """Of the GPU worker's warm-up it has DotCache's hook alone."""

    def compile_or_warm_up_model(self):
        calibrate_keys(self)
        return super().compile_or_warm_up_model()
