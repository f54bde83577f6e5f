"""The attention backend FISH_KVCACHE: our kernel for decodes, FlashAttention for the rest.

`ops` needs only torch and triton; the modules beside it are the glue to vLLM.
"""
