"""Stock speculation and RecoverSSM in the real engine, each against the same model in float32."""

import pytest

from harness import float32
from harness.decoding import generate, random_prompts
from harness.engine import Engine
from support import together


@pytest.mark.gpu
@pytest.mark.parametrize("name", float32.MODEL_NAMES)
def test_no_further_from_float32_than_stock(name, tmp_path):
    print(name, gaps := float32.speculation_gaps(name, tmp_path))
    assert gaps.accepted_drafts > 1000
    assert gaps.stock.mean < 0.02  # So all three hold the same model.
    assert gaps.ours.mean <= 1.05 * gaps.stock.mean  # Each mean has a sampling error of about 2%.


@pytest.mark.slow
@pytest.mark.skipif(together.ON_GPU, reason="a GPU runs the real shapes")
def test_a_tiny_model_on_the_cpu_agrees_with_float32(tmp_path, device, monkeypatch):
    folder, arguments = together.prepare(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    exact, prompts = float32.Float32Model(folder, device), random_prompts([3, 12], vocabulary=16)
    with Engine(folder, use_replayssm=True, **arguments | float32.ARGUMENTS) as engine:
        answers = engine.call(generate, prompts, 12)
    print(gap := exact.gap(prompts, answers))
    assert gap.mean < 0.02
