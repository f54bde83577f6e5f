"""What the harness's models need for steady traffic: a tokenizer, and a gauge of the GPU."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from harness import MODELS


def with_tokenizer(model: str | Path, folder: Path) -> Path:
    """A copy of a model's folder, with a tokenizer in which token n is the word "tn"."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    copy = Path(shutil.copytree(MODELS / model, folder / Path(model).name))
    size = json.loads((copy / "config.json").read_bytes())["vocab_size"]
    tokenizer = Tokenizer(models.WordLevel({f"t{n}": n for n in range(size)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(copy / "tokenizer.json"))
    (copy / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return copy


def gpu_gauges() -> dict[str, Callable[[], float]]:
    """The share of the last fifth of a second in which a kernel ran on the first visible GPU."""
    import torch
    from vllm.platforms import current_platform
    from vllm.third_party import pynvml

    if not torch.cuda.is_available():
        return {}
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(current_platform.device_id_to_physical_device_id(0))
    return {"gpu_busy": lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100}
