"""vLLM's command, with further flags from a variable: any user can read a command line."""

import json
import os
import runpy
import sys

VLLM, VARIABLE = "vllm.entrypoints.cli.main", "GRAFT_SECRET_FLAGS"

if __name__ == "__main__":
    sys.argv += json.loads(os.environ.pop(VARIABLE))
    runpy.run_module(VLLM, run_name="__main__", alter_sys=True)
