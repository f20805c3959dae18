"""Finds a server's peak throughput, then offers it three times as much, checking every reply.

It does so without deadlines, and then with one of twenty times a call's own duration.

Usage: python bench/overload.py [--seconds 60] [--threads N]
Exits with 1 on a wrong reply, a crash, memory over the limit, or less than 90% of the peak served.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from local_server import BIN_DIR, MIB, local_server, peak_memory

LIMIT = 512 * MIB
DEADLINE_CALLS = 20
# Much arithmetic for its bytes, so that the load generator leaves the cores to the server.
WORKLOAD = ["conv3d", "--shape", "1,32,32,32,16", "--shape", "filter=5,5,5,16,16", "--check"]


def load(address: str, *flags: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        command = [str(BIN_DIR / "cuboid"), "load", *WORKLOAD, "--server", address, *flags]
        subprocess.run([*command, "--retries", "0", "--json", str(report)], check=True)
        return json.loads(report.read_text())["stages"]


def holds(address: str, peak: float, seconds: float, timeout_ms: int | None) -> bool:
    deadline = ["--timeout", f"{timeout_ms}ms"] if timeout_ms else []
    (stage,) = load(address, "--rate", str(3 * peak), "--duration", str(seconds), *deadline)
    share = stage["throughput"] / peak
    label = f"deadline {timeout_ms} ms" if timeout_ms else "no deadline"
    print(f"{label}: served {share:.0%} of the peak; {stage['statuses']}")
    expected = {"OK", "RESOURCE_EXHAUSTED", *(["DEADLINE_EXCEEDED"] if timeout_ms else [])}
    return share >= 0.9 and {status for status, n in stage["statuses"].items() if n} <= expected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--threads", help="for the server")
    options = parser.parse_args()
    flags = ["--threads", options.threads] if options.threads else []
    with local_server("--memory-limit", str(LIMIT), *flags) as (address, server):
        sweep = load(address, "--concurrency", "1,2,4,8", "--duration", str(options.seconds / 12))
        peak = max(stage["throughput"] for stage in sweep)
        print(f"peak {peak:.1f}/s; offering {3 * peak:.1f}/s")
        passed = [
            holds(address, peak, options.seconds, timeout)
            for timeout in (None, round(DEADLINE_CALLS / peak * 1000))
        ]
        memory = peak_memory(server)
    print(f"at most {memory / MIB:.0f} MiB of {LIMIT // MIB}")
    return int(not all(passed) or memory > LIMIT or server.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
