"""The CPU's worker for DotCache's engine tests."""

from support.cpu_worker import InterpretedWorker
from vllm_overlay.dotcache.hooks import fix_statistics
from vllm_overlay.dotcache.ops.encode import encode


class QuickWorker(InterpretedWorker):
    """Of the GPU worker's warm-up it has DotCache's hook alone."""

    def compile_or_warm_up_model(self):
        encode.__kwdefaults__["tile"] = 256  # The interpreter's time goes by the program.
        fix_statistics(self)
        return super().compile_or_warm_up_model()
