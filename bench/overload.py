"""Finds a server's peak throughput, then offers it three times as much, checking every reply.

Usage: python bench/overload.py [--seconds 60]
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
# Much arithmetic for its bytes, so that the load generator leaves the cores to the server.
WORKLOAD = ["conv3d", "--shape", "1,32,32,32,16", "--shape", "filter=5,5,5,16,16", "--check"]


def load(address: str, *flags: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        command = [str(BIN_DIR / "cuboid"), "load", *WORKLOAD, "--server", address, *flags]
        subprocess.run([*command, "--retries", "0", "--json", str(report)], check=True)
        return json.loads(report.read_text())["stages"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    seconds = parser.parse_args().seconds
    with local_server("--memory-limit", str(LIMIT)) as (address, server):
        sweep = load(address, "--concurrency", "1,2,4,8", "--duration", str(seconds / 12))
        peak = max(stage["throughput"] for stage in sweep)
        (overload,) = load(address, "--rate", str(3 * peak), "--duration", str(seconds))
        memory = peak_memory(server)
    share = overload["throughput"] / peak
    print(f"peak {peak:.1f}/s; offered {3 * peak:.1f}/s; served {share:.0%} of the peak")
    print(f"{overload['statuses']}; at most {memory / MIB:.0f} MiB of {LIMIT // MIB}")
    unexpected = {status for status, count in overload["statuses"].items() if count}
    unexpected -= {"OK", "RESOURCE_EXHAUSTED"}
    return int(share < 0.9 or memory > LIMIT or bool(unexpected) or server.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
