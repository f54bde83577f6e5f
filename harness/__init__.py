"""What the benchmarks and the engine tests share: small models, engines and servers."""

from pathlib import Path

MODELS = Path(__file__).parent / "models"
