"""Benchmarks of Cuboid beside other engines. Start them with bench/run."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / "build" / "bin"
