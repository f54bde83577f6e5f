"""The command `vllm-graft`, with a module for each of its commands. Every build has it."""
