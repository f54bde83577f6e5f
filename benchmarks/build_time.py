"""A warm ./build.sh beside `wheel unpack` and `wheel pack` of the same wheel."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUILD = Path(__file__).parents[1] / "build.sh"


def seconds(*command: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        seconds(BUILD, "--out", scratch)
        ours = statistics.median(seconds(BUILD, "--out", scratch) for _ in range(3))
        (wheel,) = Path(scratch).glob("*.whl")
        tool, unpacked = (sys.executable, "-m", "wheel"), Path(scratch, "unpacked")
        theirs = seconds(*tool, "unpack", wheel, "--dest", unpacked)
        theirs += seconds(*tool, "pack", *unpacked.iterdir(), "--dest-dir", scratch)
    print(f"build.sh {ours:.1f} s, unpack and pack {theirs:.1f} s: {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
