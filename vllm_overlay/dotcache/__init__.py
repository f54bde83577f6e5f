"""DotCache: attention straight on low-bit KV pages.

`ops` needs only torch and triton, and `pages` is the public API over its reference. The other
modules are the glue to vLLM.
"""
