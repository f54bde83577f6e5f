"""`vllm-graft verify FEATURE...` in Triton's interpreter: the same trials, at small sizes."""

import sys
from functools import partial

import torch

from support import interpreter
from vllm_overlay.cli import runner
from vllm_overlay.common import gpu
from vllm_overlay.common.trials.attention import Shape
from vllm_overlay.common.trials.trial import Check
from vllm_overlay.dotcache import checks as dotcache
from vllm_overlay.fish_kvcache import checks as fish
from vllm_overlay.recoverssm import checks as recoverssm
from vllm_overlay.scale_refresh import checks as scale_refresh

SHAPE = Shape("small", (130, 20), heads=2, kv_heads=1, head_size=64, queries=2)
GDN = recoverssm.Sizes(3, 2, 1, 1, 16, group=2)
TRIALS = {
    "recoverssm": [partial(recoverssm.Speculation, GDN), partial(recoverssm.MixedStep, 70, GDN)],
    "fish_kvcache": [partial(fish.Decode, SHAPE, t) for t in (torch.bfloat16, torch.float8_e4m3fn)],
    "dotcache": [partial(dotcache.Decode, SHAPE, 4)],
    "scale_refresh": [scale_refresh.Overwrite],
}

if __name__ == "__main__":
    interpreter.mend()
    gpu.H100 = gpu.GpuLimits(2, gpu.H100.shared_bytes)  # The time goes by the program.
    checks = {name: [Check("small", t) for t in TRIALS[name]] for name in sys.argv[1:] or TRIALS}
    sys.exit(0 if runner.run(checks, torch.device("cpu")) else 1)
