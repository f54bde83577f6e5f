"""What the benchmarks and the engine tests share: small models, engines and servers."""

import json
import tempfile
from pathlib import Path

MODELS = Path(__file__).parent / "models"


# The steps that size a default cache can give NaN logits. With drafts and a smaller vocabulary,
# vLLM's rejection sampler then picks a token from its padding, and the drafter's embedding faults.
VOCAB_SIZE_FOR_DEFAULT_CACHE = 8192


def model_folder(parent: Path | str, name: str, **changes: object) -> Path:
    """One of the small models, with other values in its config."""
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))
    config = json.loads((MODELS / name / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder
