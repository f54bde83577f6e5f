"""Where vLLM's flags are read. `words` needs no package; the others use vLLM's own parser."""
