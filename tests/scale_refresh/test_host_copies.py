from pathlib import Path

import pytest
import vllm

from graft_tool.names import host_copies
from vllm_overlay import scale_refresh

TABLE = Path(scale_refresh.__file__).with_name("host_copies.toml")
REVIEWS = host_copies.read_reviews(TABLE.read_text())


@pytest.fixture(scope="module")
def copies():
    root = Path(vllm.__file__).parents[1]
    sources = {str(p.relative_to(root)): p.read_text() for p in root.glob("vllm/**/*.py")}
    return host_copies.find_host_copies(sources)


def test_every_host_copy_in_vllm_is_reviewed(copies):
    assert [copy for copy in copies if host_copies.review_of(copy, REVIEWS) is None] == []


def test_every_review_has_its_copy(copies):
    assert {host_copies.review_of(copy, REVIEWS) for copy in copies} >= set(REVIEWS)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("self.alpha = layer.weight_scale.item()", "alpha"),
        ("self.out_scale = tensor.max().item()", "out_scale"),
        ("value = float(layer.input_scale); self.gain = 1 / value", "gain"),
        ("self.descale: float = layer._k_scale.to('cpu')", "descale"),
        ("self.cache[key] = layer.scales.tolist()", "cache"),
        ("self.logit *= layer._q_scale_float", "logit"),
        ("self.a, _ = layer._k_scale_float, 0", "a"),
        ("setattr(layer, 'w_scale_float', 1.0)", "w_scale_float"),
        ("return Plan(gain=layer._v_scale_float)", "gain"),
        ("self.bmm1_scale = layer._k_scale_float", "bmm1_scale"),  # Known, but in other files.
    ],
)
def test_a_new_copy_is_named(body, name):
    sources = {"vllm/new.py": f"def load(self, layer):\n    {body}\n"}
    (copy,) = host_copies.find_host_copies(sources)
    assert copy == host_copies.HostCopy("vllm/new.py", 2, name)
    assert host_copies.review_of(copy, REVIEWS) is None


def test_what_is_no_copy():
    source = """
class Impl:
    def __init__(self, scale):
        self.scale = float(scale)
    def forward(self, layer, lengths):
        self.longest = lengths.max().item()
        return kernel(scale=layer._k_scale_float)
"""
    assert host_copies.find_host_copies({"vllm/new.py": source}) == []
