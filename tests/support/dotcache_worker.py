"""The CPU's worker for DotCache's engine tests."""

from support.cpu_worker import InterpretedWorker
from vllm_overlay.dotcache.hooks import calibrate_keys


class QuickWorker(InterpretedWorker):
    """Of the GPU worker's warm-up it has DotCache's hook alone."""

    def compile_or_warm_up_model(self):
        calibrate_keys(self)
        return super().compile_or_warm_up_model()


class CheckpointingWorker(QuickWorker):
    """Its GDN layers save a prefill's checkpoint in passing, as they do on a GPU."""

    def load_model(self, **options):
        from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn

        gdn.QwenGatedDeltaNetAttention.get_cache_checkpoint_alignment = lambda _: gdn.FLA_CHUNK_SIZE
        super().load_model(**options)
