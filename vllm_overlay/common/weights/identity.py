"""What wrote a block, as part of its hash: so no tier of the cache can serve another's blocks.

It joins each request's `cache_salt`, which is in the first block's hash and so in all that follow.
"""

import hashlib
import uuid
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.request import Request

_SUFFIX = "graft_salt_suffix"  # On a request.


@dataclass(frozen=True)
class Identity:
    """What a block's bytes depend on. With no part set, the hashes are stock's."""

    page_format: str = ""  # What else a page depends on, if other engines may read it.
    weights: str = ""  # Their digest, once they have been updated.
    measurements: int = 0  # How often this engine has measured statistics again.

    @cached_property
    def salt(self) -> str:
        return digest(astuple(self)) if self != Identity() else ""


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def unique() -> str:
    """Make a salt for blocks that no one may find again."""
    return uuid.uuid4().hex


def add_salt(request: "Request", salt: str) -> None:
    """Replace the salt that the request was given before. The user's own stays in front."""
    old, new = vars(request).get(_SUFFIX, ""), salt and f"+{salt}"
    if new != old:
        request.cache_salt = (request.cache_salt or "").removesuffix(old) + new
        vars(request)[_SUFFIX] = new
        request.block_hashes.clear()  # Connectors hold this list.
        request.update_block_hashes()
