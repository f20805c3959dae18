"""How long a private server takes from nothing to its first answer. The target is 0.3 s.

It measures the Python package that is installed, and the programs that are on PATH.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import cuboid

TARGET_SECONDS = 0.3
MODEL = Path(__file__).resolve().parents[1] / "scripts/demo_model/phantom_unet.onnx"
VOLUME = np.zeros((16, 16, 16), np.float32)


def time_local() -> float:
    start = time.perf_counter()
    with cuboid.local(model_dir=MODEL.parent) as client:
        client.run(MODEL.stem, VOLUME)
        return time.perf_counter() - start


def time_command() -> float:
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x.npy"), VOLUME)
        command = ["cuboid", "run", str(MODEL), "x.npy", "-o", "y.npy"]
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs = parser.parse_args().runs
    if not shutil.which("cuboid"):
        sys.exit("cuboid is not on PATH")
    ways: dict[str, Callable[[], float]] = {
        "cuboid.local(), until the first result": time_local,
        "cuboid run MODEL.onnx, until it exits": time_command,
    }
    print("| way | first | median | slowest |\n|---|--:|--:|--:|")
    slowest = 0.0
    for name, measure in ways.items():
        seconds = [measure() for _ in range(runs)]
        figures = (seconds[0], statistics.median(seconds), max(seconds))
        print(f"| {name} |", *(f"{figure:.3f} s |" for figure in figures))
        slowest = max(slowest, *seconds)
    if slowest >= TARGET_SECONDS:
        sys.exit(f"The slowest start missed the target of {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main()
