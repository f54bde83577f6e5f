"""Sample output of `vllm-graft info` and, on a GPU, of `vllm-graft verify`.

python benchmarks/self_check.py
"""

import subprocess
import sys

from harness.results import RESULTS, load, write

DATA = RESULTS / "self_check.json"
_ROWS_SHOWN = 1


def _session(command: str, lines: list[str]) -> str:
    return "\n".join(["```console", f"$ vllm-graft {command}", *lines, "```"])


def info_example() -> str:
    lines = load(DATA)["info"]
    first = next(index for index, line in enumerate(lines) if line.startswith(" "))
    return _session("info", [*lines[: first + _ROWS_SHOWN], "  ..."])


def verify_example() -> str:
    *lines, verdict = load(DATA)["verify"]
    return _session("verify", [*lines[: 2 + _ROWS_SHOWN], "...", verdict])


BLOCKS = (info_example, verify_example)


def main() -> None:
    import torch

    data = load(DATA)
    for command in ("info", "verify")[: 1 + torch.cuda.is_available()]:
        words = [sys.executable, "-P", "-m", "vllm_overlay.cli", command]
        data[command] = subprocess.check_output(words, text=True).splitlines()
    write(DATA, data)


if __name__ == "__main__":
    main()
