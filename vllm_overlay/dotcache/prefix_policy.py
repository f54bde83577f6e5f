"""DotCache asks for prefix hits inside a block, since it makes a hybrid's blocks longer."""

from vllm_overlay.dotcache.dtypes import is_on

policy = is_on
