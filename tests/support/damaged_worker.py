"""A worker whose DotCache stores wrong values while the file that DAMAGE_FILE names exists."""

import os

from vllm_overlay.dotcache.backend import DotCacheImpl

_write = DotCacheImpl.write


def _write_wrongly(self, key, value, *others, **keywords):
    if os.path.exists(os.environ["DAMAGE_FILE"]):
        value = value.roll(1, -1)
    return _write(self, key, value, *others, **keywords)


DotCacheImpl.write = _write_wrongly


class Extension:
    """Named as --worker-extension-cls, this makes the worker import the damage."""
