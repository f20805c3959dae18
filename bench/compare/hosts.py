"""Cuboid on hosts that are shared, or large.

`busy` measures a network on two CPUs, alone and beside a busy process. `cores` is a simulation of
sliding windows on 16 to 64 cores, from the times of their tasks on one.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from . import BIN, network_zoo, report
from .hosts_simulation import LOOP_SECONDS_PER_THREAD, speedup
from .network_zoo import INPUT_SHAPES
from .report import number
from .runtimes import triton_runner
from .worker import cuboid_server

CORES = (16, 32, 64)
# It ends by itself if this process does.
BUSY_LOOP = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: ..."


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BUSY_LOOP], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout and process.stdout.readline()
            yield
        finally:
            process.terminate()


def cpu_milliseconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) * 1e3 / os.sysconf("SC_CLK_TCK")


def measure_busy(folder: Path, args: argparse.Namespace) -> tuple[list[str], object]:
    x = network_zoo.random_volume((1, INPUT_SHAPES[args.network][1], *[args.side] * 3))
    cases = [(host, threads) for host in ("alone", "beside a busy process") for threads in (1, 2)]
    times: dict[tuple[str, int], list[float]] = {case: [] for case in cases}
    cpu = dict.fromkeys(cases, 0.0)
    with ExitStack() as stack:
        servers = {}
        for threads in (1, 2):
            flags = ("--model-dir", folder, "--threads", threads)
            address, pid = stack.enter_context(cuboid_server(*flags))
            servers[threads] = triton_runner(address, args.network, {"input": x}, {}), pid
        expected = servers[1][0]()[0]
        servers[2][0]()
        for host, threads in cases * args.rounds:
            run, pid = servers[threads]
            with nullcontext() if host == "alone" else busy_process():
                before = cpu_milliseconds(pid)
                result, milliseconds = run()
                cpu[host, threads] += cpu_milliseconds(pid) - before
            times[host, threads].append(milliseconds)
            if not np.array_equal(result, expected):
                raise SystemExit(f"the result changed with {threads} threads {host}")
    rows = [
        [
            f"{threads}, {host}",
            number(median(times[host, threads])),
            number(median(times["alone", 1]) / median(times[host, threads]), "×"),
            number(cpu[host, threads] / sum(times[host, threads])),
        ]
        for host, threads in cases
    ]
    legend = (
        f"Measured: `{args.network}` on {args.side}³ voxels and two CPUs. The median of "
        f"{args.rounds} interleaved runs, of the server's compute time."
    )
    table = report.table(["threads", "ms", "speed-up", "CPUs used"], rows)
    return [table, legend], {row[0]: times[case] for row, case in zip(rows, cases)}


def simulate_cores(folder: Path, args: argparse.Namespace) -> tuple[list[str], object]:
    command = [BIN / "task_times", folder / f"{args.network}.onnx", "--passes", args.passes]
    command += ["--channels", INPUT_SHAPES[args.network][1], "--window", *[args.side] * 3]
    measured = json.loads(subprocess.check_output(list(map(str, [*command, "--cores", *CORES]))))

    def simulate(groups: int, threads: int) -> float:
        steps = measured["steps"][str(threads)]
        return speedup(steps, args.passes, groups, threads, measured["group_step_seconds"])

    rows, data = [], {}
    for cores in CORES:
        groups, threads = measured["groups"][str(cores)]
        data[cores] = [simulate(1, cores), simulate(groups, threads)]
        rows.append([str(cores), *(number(s, "×") for s in data[cores]), f"{groups} × {threads}"])
    header = ["cores (simulated)", "as one team", "in groups", "groups × threads"]
    legend = (
        f"A simulation, not a measurement: the speed-up over one core of {args.passes} passes of "
        f"`{args.network}` on {args.side}³ windows, from the measured time of each task on one "
        f"core. A loop is assumed to cost {LOOP_SECONDS_PER_THREAD * 1e6:g} µs a thread. It leaves "
        "out cutting and blending, and all that cores share: memory bandwidth, caches and power."
    )
    return [report.table(header, rows), legend], data


def main() -> None:
    parts = {"busy": measure_busy, "cores": simulate_cores}
    parser = report.make_parser(__doc__)
    parser.add_argument("--only", type=report.names, default=list(parts))
    parser.add_argument("--network", choices=INPUT_SHAPES, default="nnunet")
    parser.add_argument("--side", type=int, default=96, help="of the volume, and of a window")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--passes", type=int, default=72, help="windows × flips × folds in a layer")
    args = parser.parse_args()
    if not set(args.only) <= set(parts):
        parser.error(f"the parts are {' and '.join(parts)}")
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        parser.error("this needs two CPUs")
    os.sched_setaffinity(0, cpus)
    args.threads = len(cpus)

    with TemporaryDirectory() as scratch:
        network_zoo.export(args.network, Path(scratch), 1)
        results = {name: parts[name](Path(scratch), args) for name in args.only}
    sections = [section for texts, _ in results.values() for section in texts]
    report.write(args, "hosts", sections, {name: data for name, (_, data) in results.items()})


if __name__ == "__main__":
    main()
