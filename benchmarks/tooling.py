"""A warm ./build.sh beside `wheel unpack` and `wheel pack`, and dry runs of a rebase. No GPU.

python benchmarks/tooling.py
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from harness.results import RESULTS, write

ROOT = Path(__file__).parents[1]
_NEEDS_WORK = 3


def timed(*command: str | Path) -> tuple[float, str]:
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode not in (0, _NEEDS_WORK):
        raise SystemExit(f"{command[0]} failed:\n{result.stderr}")
    return time.perf_counter() - start, result.stdout


def measure_build() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        times = [timed(ROOT / "build.sh", "--out", scratch)[0] for _ in range(4)]
        (wheel,) = Path(scratch).glob("*.whl")
        tool, unpacked = (sys.executable, "-m", "wheel"), Path(scratch, "unpacked")
        theirs = timed(*tool, "unpack", wheel, "--dest", unpacked)[0]
        theirs += timed(*tool, "pack", *unpacked.iterdir(), "--dest-dir", scratch)[0]
    return {"ours_s": round(statistics.median(times[1:]), 1), "repack_s": round(theirs, 1)}


def measure_dry_run(release: str) -> dict[str, Any]:
    command = (ROOT / "scripts/graft", "rebase", release, "--dry-run", "--json")
    timed(*command)  # Fills the cache.
    seconds, output = timed(*command)
    report = json.loads(output)
    breaks = sum(finding["breaks"] for finding in report["findings"])
    return {
        "patches": Counter(patch["status"] for patch in report["patches"]),
        "breaks": breaks,
        "to_review": len(report["findings"]) - breaks,
        "seconds": round(seconds),
    }


def main() -> None:
    major, minor = map(int, (ROOT / "VERSION").read_text().split(".")[:2])
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    data = {
        "machine": f"{os.cpu_count()} cores of {model[1] if model else 'an unknown processor'}",
        "build": measure_build(),
        "dry_runs": {r: measure_dry_run(r) for r in (f"{major}.{minor - n}.0" for n in (1, 2))},
    }
    print(data)
    write(RESULTS / "tooling.json", data)


if __name__ == "__main__":
    main()
