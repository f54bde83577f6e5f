"""What the benchmarks and the engine tests share: small models, engines and one timer."""

from pathlib import Path

MODELS = Path(__file__).parent / "models"
