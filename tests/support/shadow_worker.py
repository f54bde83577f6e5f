"""The CPU's worker for shadow mode, whose timers are CUDA's."""

import time

import torch

from support.dotcache_worker import QuickWorker


class _Event:
    def __init__(self):
        self.clock = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, later):
        return 1e3 * (later.clock - self.clock)


class ShadowWorker(QuickWorker):
    def compile_or_warm_up_model(self):
        from vllm_overlay.dotcache.shadow import backend

        torch.cuda._sleep, backend._now = lambda cycles: None, _Event
        return super().compile_or_warm_up_model()
