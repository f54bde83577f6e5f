"""The name check: what it finds when upstream changes and no patch conflicts."""

import difflib
from textwrap import dedent

import pytest

from graft_tool.errors import GraftError
from graft_tool.names.check import check_names
from graft_tool.names.patched_source import PatchedSource
from graft_tool.names.release import Release
from graft_tool.releases.downloads import Downloads
from graft_tool.series.applying import SourceFile
from graft_tool.series.contents import HOST_COPY_TABLE, Contents
from graft_tool.series.patch import Patch
from support.projects import HEADER, NUMBERS, SOURCE, Checkout

UPSTREAM = {
    "vllm/__init__.py": "",
    "vllm/api/__init__.py": "from ..ops import *\nfrom vllm.config import Config\n",
    "vllm/third_party/deep_gemm/__init__.py": "",
    "vllm/ops.py": "def scale(x, factor, clamp=False):\n    return x * factor\n",
    "vllm/config.py": dedent("""\
        from dataclasses import dataclass

        @dataclass
        class Cache:
            block_size: int
            dtype: str = "auto"

        @dataclass
        class Config:
            cache: "Cache | None"
            spares: list[Cache]
        """),
    "vllm/layer.py": dedent("""\
        from abc import abstractmethod
        import torch
        from vllm.config import Config
        from vllm.ops import scale

        class Layer(torch.nn.Module):
            def __init__(self, config: Config):
                self.config = config

            def load(self):
                self.weight_scale = 1

            def forward(self, x):
                '''Doubles.'''
                return x + x

            def run(self, x):
                count = 1
                print(count)
                print(1)
                print(2)
                print(3)
                return x
        """),
}
OVERLAY = dedent("""\
    from vllm import api
    from vllm.config import Cache
    from vllm.layer import Layer

    class Ours(Layer):
        def forward(self, x):
            size = self.config.cache.block_size
            return api.scale(super().forward(x), size * self.weight_scale)

        def extra(self):
            return [spare.dtype for spare in self.config.spares], Cache(block_size=4)
    """)
HOOK = ("        return x\n", "        return scale(x, count)\n")


def hook(source, old, new):
    before = source["vllm/layer.py"]
    sides = before.splitlines(True), before.replace(old, new).splitlines(True)
    return HEADER + "".join(difflib.unified_diff(*sides, "a/vllm/layer.py", "b/vllm/layer.py"))


def patched(source, overlay):
    files = {path: SourceFile(text.encode()) for path, text in source.items()}
    patch = Patch("demo/hook.patch", hook(source, *HOOK).encode())
    overlay = overlay if isinstance(overlay, dict) else {"vllm_overlay/ours.py": overlay}
    ours = {path: text.encode() for path, text in overlay.items()}
    return PatchedSource.of(Release.of(files), Contents([patch], ours))


def changed(*edits):
    """Each edit replaces a text everywhere, or with None for the old text, adds a file."""
    source = dict(UPSTREAM)
    for old, new in edits:
        if old is None:
            source = {path: text for path, text in (source | new).items() if text is not None}
        else:
            assert any(old in text for text in source.values()), old
            source = {path: text.replace(old, new) for path, text in source.items()}
    return source


def findings(*edits, overlay=OVERLAY):
    old = patched(UPSTREAM, overlay)
    new = patched(changed(*edits), overlay) if edits else old
    return check_names(Downloads.from_environment(), old, new)


def brief(found):
    return [f"{'break' if f.breaks else 'review'} {f.kind} {f.name}" for f in found]


@pytest.mark.parametrize(
    "edit",
    [
        ("'''Doubles.'''", "'''Twice.'''  # A comment."),
        ("clamp=False)", "clamp=False, fast=True)"),
        ("clamp=False", "clamp=True"),
        (", clamp=False", ""),
        ("x + x", "x + x + x"),
        ('dtype: str = "auto"', 'dtype: str = Field("auto", max_length=9)'),
        ("x * factor", "factor * x"),
        (
            None,
            {"vllm/layer.py": UPSTREAM["vllm/layer.py"].replace("Layer", "New") + "Layer = New\n"},
        ),
        ("class Layer(torch.nn.Module):", "class Base(torch.nn.Module): pass\nclass Layer(Base):"),
        (
            None,
            {
                "vllm/ops.py": "from vllm.fast import scale\n",
                "vllm/fast.py": UPSTREAM["vllm/ops.py"],
            },
        ),
    ],
    ids=[
        "docstring",
        "optional parameter",
        "default of a parameter that we do not pass",
        "removal of one",
        "body that our override always calls",
        "validation of a field",
        "body of a callee",
        "old name kept",
        "new base",
        "re-export",
    ],
)
def test_a_harmless_change_is_not_reported(edit):
    assert findings(edit) == []


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (("class Layer(", "class Block("), ["break gone vllm.layer.Layer"]),
        (
            ("block_size", "page_size"),
            ["break gone vllm.config.Cache.block_size", "break signature vllm.config.Cache"],
        ),
        (("dtype:", "kind:"), ["break gone vllm.config.Cache.dtype"]),
        (('= "auto"', "= Default()"), ["review field vllm.config.Cache.dtype"]),
        (("block_size: int", "block_size: Size"), ["review field vllm.config.Cache.block_size"]),
        (("weight_scale", "scale"), ["break gone vllm.layer.Layer.weight_scale"]),
        (("def forward", "def step"), ["break gone vllm.layer.Layer.forward"]),
        (("from ..ops import *\n", ""), ["break moved vllm.api.scale"]),
        (("x, factor,", "x, factor, out,"), ["break signature vllm.ops.scale"]),
        (("x, factor,", "factor, x,"), ["review signature vllm.ops.scale"]),
        (
            ("forward(self, x)", "forward(self, x, mask=None)"),
            ["break signature vllm.layer.Layer.forward"],
        ),
        (
            ("    def load", "    def extra(self): pass\n    def load"),
            ["review shadowed vllm.layer.Layer.extra"],
        ),
        (
            ("    def load", "    @abstractmethod\n    def load"),
            ["break abstract vllm.layer.Layer.load"],
        ),
    ],
    ids=lambda value: value[0].replace("vllm.", "") if isinstance(value, list) else "",
)
def test_a_change_that_affects_the_overlay(edit, expected):
    assert brief(findings(edit)) == expected


def test_a_moved_class_is_followed_to_its_new_home():
    moved = {"vllm/config.py": None, "vllm/settings/cache.py": UPSTREAM["vllm/config.py"]}
    found = findings((None, moved), ("vllm.config", "vllm.settings.cache"), ("dtype:", "dtypes:"))
    assert brief(found) == ["break gone vllm.config.Cache.dtype", "break moved vllm.config.Cache"]
    assert found[1].moved_to == ("vllm.settings.cache.Cache",)
    assert "dtypes is new there" in found[0].detail
    assert [str(place) for place in found[0].places] == ["vllm_overlay/ours.py:11"]


def test_a_mended_import_is_still_compared_with_its_old_home():
    moved = {"vllm/ops.py": None, "vllm/fast.py": UPSTREAM["vllm/ops.py"]}
    edits = (None, moved), ("vllm.ops", "vllm.fast"), ("x, factor,", "factor, x,")
    found = findings(*edits, overlay="from vllm.fast import scale\nscale(1, 2)\n")
    assert brief(found) == ["review signature vllm.fast.scale"]


def test_a_moved_module_and_one_that_is_named_in_a_string():
    moved = {"vllm/ops.py": None, "vllm/math/basic.py": UPSTREAM["vllm/ops.py"]}
    overlay = "import vllm.ops\nPATH = 'vllm.ops:scale'\nLOGGER = 'vllm.ours'\n"
    found = findings((None, moved), ("vllm.ops", "vllm.math.basic"), overlay=overlay)
    assert [finding.moved_to for finding in found] == [
        ("vllm.math.basic",),
        ("vllm.math.basic.scale",),
    ]


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (("count", "total"), "vllm.layer.count"),
        (("from vllm.ops import scale\n", ""), "vllm.layer.scale"),
        (("from vllm.ops import", "if TYPE_CHECKING: from vllm.ops import"), "vllm.layer.scale"),
    ],
    ids=["local variable", "import", "import for typing"],
)
def test_a_hook_loses_a_name_of_the_code_around_it(edit, name):
    (finding,) = findings(edit)
    assert (finding.name, finding.breaks) == (name, True)
    assert [place.patch for place in finding.places] == ["demo/hook.patch"]


@pytest.mark.parametrize(
    "overlay",
    [
        "from vllm.layer import Layer\n"
        "class M:\n def forward(self, x): return x and super().forward(x)\n"
        "class C(M, Layer): pass",
        "def f():\n from vllm.layer import Layer\n class C(Layer):\n  def forward(self, x): pass",
    ],
    ids=["mixin", "class in a function"],
)
def test_an_indirect_override(overlay):
    assert findings(overlay=overlay) == []
    assert brief(findings(("x + x", "x - x"), overlay=overlay)) == [
        "review body vllm.layer.Layer.forward"
    ]


@pytest.mark.parametrize(
    "overlay",
    [
        "def f(thing):\n    return thing.weight_scale",
        "NAMES = ['weight_scale']",
        "from vllm.layer import Layer\nclass C(Layer):\n def f(self): self.weight_scale = 2",
        "from vllm.layer import Layer\ndef f(x: Layer):\n    return getattr(x, 'weight_scale', 1)",
    ],
    ids=["no type", "string", "store", "getattr with a default"],
)
def test_a_name_that_may_be_gone_is_for_review(overlay):
    (finding,) = findings(("weight_scale", "factor"), overlay=overlay)
    assert (finding.name.endswith("weight_scale"), finding.breaks) == (True, False)


@pytest.mark.parametrize(
    ("overlay", "expected"),
    [
        (OVERLAY, []),
        ("import vllm._C\nfrom vllm.third_party.deep_gemm.kernels import gemm", []),
        ("from vllm.ops import scales", ["break gone vllm.ops.scales"]),
        ("from vllm.nowhere import thing\nthing()", ["break gone vllm.nowhere.thing"]),
        ("from vllm.ops import scale\nscale(1, factors=2)", ["break signature vllm.ops.scale"]),
        (
            "from vllm.api import Config\ndef f(c: Config): c.cach",
            ["break gone vllm.config.Config.cach"],
        ),
        ("BACKEND = 'vllm_overlay.ours.Backend'", ["break gone vllm_overlay.ours.Backend"]),
        ("def (", ["break syntax vllm_overlay/ours.py"]),
    ],
    ids=["sound", "built by upstream", "name", "module", "call", "attribute", "own path", "syntax"],
)
def test_one_release_alone(overlay, expected):
    assert brief(findings(overlay=overlay)) == expected


def test_a_parameter_with_no_type_has_the_type_of_what_is_passed():
    overlay = "from vllm.config import Cache\ndef g(x): x.dtype\ndef f(x): g(x=x)\nf(Cache(1))"
    edits = ("dtype:", "kind:"), ("x * factor", "x.dtype")
    assert "break gone vllm.config.Cache.dtype" in brief(findings(*edits, overlay=overlay))


def test_a_call_on_an_object_of_no_type_is_checked_by_the_methods_name():
    edit = ("def load(self)", "def load(self, path)")
    assert brief(findings(edit, overlay="def f(x): x.load()")) == ["review signature load"]


def test_an_attribute_of_our_own_is_not_taken_for_upstreams():
    overlay = "class Ours:\n def f(self): self.weight_scale = 1"
    assert findings(("weight_scale", "factor"), overlay=overlay) == []


def test_a_hook_that_merges_is_not_blamed_for_its_import_that_conflicts(tmp_path):
    checkout = Checkout.small(tmp_path, source := SOURCE | UPSTREAM)
    before = source["vllm/layer.py"]
    after = "from vllm.api import Config as C\n" + before.replace(HOOK[0], "        return C\n")
    checkout.add_patch("demo/hook.patch", hook(source, before, after))
    checkout.publish("1.1.0", changed(("from abc", "import os\nfrom abc")))
    report = checkout.report("rebase", "1.1.0", "--dry-run")
    assert (report["patches"][1]["status"], report["findings"]) == ("conflicting", [])


def test_a_dry_run_checks_the_hook_of_a_conflicting_patch(tmp_path):
    source = SOURCE | UPSTREAM
    checkout = Checkout.small(tmp_path, source)
    added = "        return scale(x, Cache(2))\n\n    def hooked(self):\n        pass\n"
    added += "import math\nfrom vllm.config import Cache\nmath.pi\n"
    checkout.add_patch("demo/hook.patch", hook(source, HOOK[0], added))
    checkout.write("vllm_overlay/ours.py", "from vllm.layer import Layer\nLayer.hooked\n")
    checkout.publish(
        "1.1.0",
        changed(
            (HOOK[0], "        return +x\n"),
            ("factor,", "factor, out,"),
            ("size: int", "size: int\n    pages: int"),
        ),
    )
    report = checkout.report("rebase", "1.1.0", "--dry-run")
    assert report["patches"][1]["status"] == "conflicting"
    # Layer.hooked comes back with the patch, so it is not reported.
    assert [(f["kind"], f["name"]) for f in report["findings"]] == [
        ("signature", "vllm.config.Cache"),
        ("signature", "vllm.ops.scale"),
    ]


def test_a_dry_run_does_not_judge_the_half_of_a_patch_that_merged(tmp_path):
    lines = NUMBERS.splitlines(True)
    hooked = ["def f():\n", "    import math\n", *(f"    {line}" for line in lines)]
    source = SOURCE | {"vllm/long.py": "".join(hooked[:1] + hooked[2:])}
    checkout = Checkout.small(tmp_path, source)
    sides = source["vllm/long.py"].splitlines(True), [*hooked, "    return math.pi\n"]
    diff = "".join(difflib.unified_diff(*sides, "a/vllm/long.py", "b/vllm/long.py"))
    checkout.add_patch("demo/hook.patch", HEADER + diff)
    checkout.publish("1.1.0", {"vllm/long.py": source["vllm/long.py"].replace("f()", "f(x)")})
    report = checkout.report("rebase", "1.1.0", "--dry-run")
    assert (report["patches"][1]["status"], report["findings"]) == ("conflicting", [])


def test_a_new_host_copy_of_a_scale():
    edit = ("self.weight_scale = 1", "self.on_host = self.weight_scale.item()")
    (finding,) = findings(edit, overlay={HOST_COPY_TABLE: ""})
    assert brief([finding]) == ["break host-copy on_host"]
    assert str(finding.places[0]) == "vllm/layer.py:11"
    review = '[[review]]\nreason = "unread"\ncopies = [["vllm/*", "on_host"]]\n'
    assert findings(edit, overlay={HOST_COPY_TABLE: review}) == []
    with pytest.raises(GraftError, match=r"host_copies\.toml cannot be read"):
        findings(edit, overlay={HOST_COPY_TABLE: "[[review]]\n"})


def test_a_review_whose_copy_has_gone_is_obsolete():
    copying = changed(("self.weight_scale = 1", "self.on_host = self.weight_scale.item()"))
    table = '[[review]]\nreason = "unread"\ncopies = [\n["vllm/*", "on_host"],\n["*", "never"]]\n'
    old, new = (patched(source, {HOST_COPY_TABLE: table}) for source in (copying, UPSTREAM))
    (finding,) = check_names(Downloads.from_environment(), old, new)
    assert brief([finding]) == ["review obsolete on_host"]
    assert str(finding.places[0]) == f"{HOST_COPY_TABLE}:4"


def test_a_replaced_method_comes_with_upstreams_diff():
    overlay = "from vllm.layer import Layer\nclass C(Layer):\n def forward(self, x): return x"
    (finding,) = findings(("x + x", "x * 2  # Faster."), overlay=overlay)
    assert "replaces it" in finding.detail
    assert finding.diff[-2:] == ("-    return x + x", "+    return x * 2  # Faster.")


@pytest.mark.parametrize(
    ("method", "reported"),
    [("pass", False), ("return self.config", True), ("def forward(self, x): pass", True)],
    ids=["unread", "we read it", "a method that we replace reads it"],
)
def test_an_extended_method_matters_if_it_sets_what_we_rely_on(method, reported):
    source = changed(("return x + x", "return x + self.config"))
    overlay = "from vllm.layer import Layer\nclass C(Layer):\n"
    overlay += " def __init__(self, config): super().__init__(config)\n"
    overlay += f" {method}" if "def" in method else f" def extra(self): {method}"
    later = {path: text.replace("= config", "= copy(config)") for path, text in source.items()}
    old, new = patched(source, overlay), patched(later, overlay)
    expected = ["review body vllm.layer.Layer.__init__"] if reported else []
    assert brief(check_names(Downloads.from_environment(), old, new)) == expected


def test_a_new_field_counts_if_the_code_that_we_build_on_reads_it():
    field = ('dtype: str = "auto"', 'dtype: str = "auto"\n    checkpoints: dict = None')
    assert findings(field) == []
    (finding,) = findings(field, ("print(1)", "print(self.config.cache.checkpoints)"))
    assert brief([finding]) == ["review new-field vllm.config.Cache.checkpoints"]
    assert finding.diff == ("+checkpoints: dict = None",)


def test_the_tests_get_only_what_the_release_breaks_and_come_last():
    test = "from vllm.ops import scale, never\nfrom vllm.config import Cache\nCache(1).dtype\n"
    overlay = {"tests/sizes.py": test, "vllm_overlay/ours.py": "from vllm.layer import Layer\n"}
    edits = ("def scale", "def times"), ("class Layer", "class Block"), ('"auto"', "None")
    places = [[place.path for place in f.places] for f in findings(*edits, overlay=overlay)]
    assert places == [["vllm_overlay/ours.py"], ["tests/sizes.py", "vllm/layer.py"]]
    found = findings(("dtype", "kind"), ("class Layer", "class Block"), overlay=overlay)
    assert brief(found) == ["break gone vllm.layer.Layer", "break gone vllm.config.Cache.dtype"]
