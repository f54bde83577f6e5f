"""Released module paths and names that have moved. Each still leads to the same object."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any, TypeVar

_ROOT = "vllm_overlay."
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The released path, and today's. None stands for a package that holds only aliases.
MODULES: dict[str, str | None] = {
    "attention_reference": "common.split_kv.reference",
    "dependent_launch": "common.dependent_launch",
    "gpu": "common.gpu",
    "metrics": "common.metrics",
    "split_merge": "common.split_kv.merge",
    "split_plan": "common.split_kv.plan",
    "split_schedule": "common.split_kv.schedule",
    "self_check": None,
    "self_check.__main__": "cli.__main__",
    "self_check.attention": "common.trials.attention",
    "self_check.cli": "cli.main",
    "self_check.node": "cli.node",
    "self_check.timing": "common.trials.timing",
    "self_check.trial": "common.trials.trial",
    "self_check.verify": "cli.verify",
    "scale_refresh.engine": "common.weights.engine",
    "dotcache.__main__": "cli.dotcache",
    "dotcache.calibration_file": "dotcache.calibration.file",
    "dotcache.report": "dotcache.shadow.report",
    "dotcache.sample": "dotcache.calibration.sample",
}
# By today's module: the released names that it lost, and where each is. Such a module sets
# `__getattr__ = aliases.moved_names(__name__)`.
NAMES: dict[str, dict[str, str]] = {
    "common.split_kv.plan": {
        "PROGRAMS_A_CORE": "common.split_kv.plan.PROGRAMS_PER_SM",
        "SMALL_PROGRAMS_A_CORE": "common.split_kv.plan.SMALL_PROGRAMS_PER_SM",
    },
    "common.weights.engine": {"settles_scales": "common.weights.engine.watches_rpcs"},
    "scale_refresh.worker": {
        name: f"common.weights.worker.{name}" for name in ("report", "refuse", "accept")
    },
    "recoverssm.gdn_layer": {"logger": "recoverssm.slots.logger"},
    "cli.main": {
        "describe": "cli.info.describe",
        **{name: f"cli.status.{name}" for name in ("PASSED", "FAILED", "CANNOT_RUN")},
    },
    "cli.verify": {name: f"cli.runner.{name}" for name in ("checks_of", "run")},
    "dotcache.calibration": {
        name: f"dotcache.calibration.measuring.{name}"
        for name in ("describe_model", "join_ranks", "measure", "measure_rank")
    },
    "dotcache.shadow": {
        name: f"dotcache.shadow.backend.{name}"
        for name in (
            "Measurements",
            "ShadowBackend",
            "ShadowImpl",
            "ShadowMetadata",
            "ShadowMetadataBuilder",
        )
    },
}


class _Importer:
    """Finds and loads the paths in MODULES."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_ROOT) or (old := name.removeprefix(_ROOT)) not in MODULES:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=MODULES[old] is None)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := MODULES[module.__name__.removeprefix(_ROOT)]:
            sys.modules[module.__name__] = import_module(_ROOT + new)

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        spec: Any = find_spec(f"{_ROOT}{MODULES[name.removeprefix(_ROOT)]}")
        return spec.loader.get_code(spec.name)


def install() -> None:
    # First in line: a layer of an image may leave an earlier build's file at the old path.
    sys.meta_path.insert(0, _Importer())


def moved_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module in NAMES."""
    moved = NAMES[module.removeprefix(_ROOT)]

    def find(name: str) -> Any:
        if name not in moved:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, new_name = moved[name].rpartition(".")
        return getattr(import_module(_ROOT + home), new_name)

    return find


def renamed_arguments(**new_names: str) -> Callable[[_Function], _Function]:
    """A decorator that accepts released keywords: `renamed_arguments(old="new")`."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            return function(*args, **{new_names.get(k, k): v for k, v in keywords.items()})

        call.__dict__["renamed_arguments"] = new_names
        return call

    return decorate
