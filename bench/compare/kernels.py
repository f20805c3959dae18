"""Times single operators on Cuboid, on its peers and through the server.

The engines take turns, round after round, and each one's best time counts. Every result is
checked first.
"""

import argparse
import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from . import BIN, ROOT, report
from .kernel_problems import TOLERANCE, Workload, write_problem
from .random_layers import random_layers
from .report import TITLES, number
from .runtimes import PEER_ENVIRONMENT
from .worker import Worker

PEERS = ["onednn", "pytorch", "onnxruntime", "tensorflow", "openvino"]
NATIVE = ["cuboid", "onednn", "eigen", "peak", "memcpy"]
ENGINES = ["cuboid", *PEERS, "eigen", "peak", "memcpy", "server"]


@dataclass
class Row:
    name: str
    group: str
    milliseconds: dict[str, list[float]] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)

    def best(self, *engines: str) -> float | None:
        return min((t for e in engines for t in self.milliseconds.get(e, [])), default=None)

    def ratio(self, *engines: str) -> float | None:
        """The time of the fastest of these, over Cuboid's."""
        theirs, ours = self.best(*engines), self.best("cuboid")
        return theirs / ours if theirs and ours else None


def start_workers(args: argparse.Namespace, folder: Path, stack: ExitStack) -> dict[str, Worker]:
    env = {"OMP_NUM_THREADS": str(args.threads)}
    command = [BIN / "kernel_bench", args.workloads, "--threads", args.threads]
    if args.isa:
        env |= {"CUBOID_ISA": args.isa, "ONEDNN_MAX_CPU_ISA": args.isa.upper()}
        command += ["--isa", args.isa]
    workers = {}
    for engine in args.engines:
        python = os.environ["CUBOID_BENCH_TENSORFLOW"] if engine == "tensorflow" else sys.executable
        peer = [python, "-m", "compare.kernel_peers", args.workloads, folder, args.threads]
        extra = {} if engine in ("cuboid", "server") else PEER_ENVIRONMENT
        worker = Worker(command if engine in NATIVE else peer, env | extra)
        workers[engine] = stack.enter_context(worker)
    return workers


def measure(workload: Workload, workers: Mapping[str, Worker], rounds: int) -> Row:
    row = Row(workload["name"], workload["group"])
    for engine, worker in workers.items():
        error = worker.prepare(engine, row.name)
        if error is None:
            continue
        if not error <= TOLERANCE:
            raise SystemExit(f"{engine} is wrong on {row.name}: its error is {error}")
        row.errors[engine], row.milliseconds[engine] = error, []
    for _ in range(rounds):
        for engine, times in row.milliseconds.items():
            # Most of the time would go to engines that cannot be the row's fastest peer.
            lagging = times and min(times) > 2 * (row.best(*PEERS) or min(times))
            if engine in ("cuboid", "server", "peak", "memcpy") or not lagging:
                times += workers[engine].run(engine, 1 if engine == "peak" else 2)
    return row


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.0%}"


def times_table(rows: Sequence[Row], engines: Sequence[str]) -> str:
    shown = [engine for engine in engines if engine in TITLES]
    header = ["workload", *(TITLES[e] for e in shown), "speed-up", "of limit", "error", "served"]
    return report.table(
        header,
        (
            [
                f"`{row.name}`",
                *(number(row.best(engine)) for engine in shown),
                number(row.ratio(*PEERS), "×"),
                percent(row.ratio("peak", "memcpy")),
                f"{row.errors['cuboid']:.1e}" if row.errors.get("cuboid") else "0",
                number(row.best("server")),
            ]
            for row in rows
        ),
    )


def summary_table(groups: Mapping[str, Sequence[Row]]) -> str:
    def ratios(rows: Sequence[Row], *engines: str) -> list[float]:
        return [ratio for row in rows if (ratio := row.ratio(*engines))]

    def mean(rows: Sequence[Row], *engines: str) -> float | None:
        return geometric_mean(values) if (values := ratios(rows, *engines)) else None

    header = ["group", "over the fastest peer", "worst row", "over oneDNN", "over Eigen"]
    return report.table(
        [*header, "of limit", "served / library", "worst row"],
        (
            [
                f"`{group}`",
                number(mean(rows, *PEERS), "×"),
                number(min(ratios(rows, *PEERS), default=None), "×"),
                number(mean(rows, "onednn"), "×"),
                number(mean(rows, "eigen"), "×"),
                percent(mean(rows, "peak", "memcpy")),
                number(mean(rows, "server")),
                number(max(ratios(rows, "server"), default=None)),
            ]
            for group, rows in groups.items()
        ),
    )


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("--workloads", type=Path, default=ROOT / "bench" / "workloads.json")
    parser.add_argument("--only", type=report.names, help="workloads or groups, between commas")
    parser.add_argument("--engines", type=report.names, default=ENGINES, help=",".join(ENGINES))
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--isa", choices=["avx2"], help="holds Cuboid and oneDNN to it")
    parser.add_argument("--random", type=int, metavar="N", help="N seeded layers as the workloads")
    args = parser.parse_args()
    if args.random:
        args.out.mkdir(parents=True, exist_ok=True)
        args.workloads = args.out / "random-workloads.json"
        args.workloads.write_text(json.dumps(random_layers(args.random)))
    workloads = json.loads(args.workloads.read_text())
    if args.only:
        workloads = [w for w in workloads if {w["name"], w["group"]} & set(args.only)]
    if not workloads or not set(args.engines) <= set(ENGINES):
        parser.error("--only or --engines names something unknown")

    groups: dict[str, list[Row]] = {}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        workers = start_workers(args, Path(folder), stack)
        for workload in workloads:
            if not set(workers) <= set(NATIVE):
                write_problem(workload, Path(folder))
            row = measure(workload, workers, args.rounds)
            groups.setdefault(row.group, []).append(row)
            print(row.name, *(f"{e}={number(row.best(e))}" for e in row.milliseconds), flush=True)

    rows = [row for members in groups.values() for row in members]
    legend = (
        "Milliseconds, at best. The speed-up is over the row's fastest peer. The limit is a direct "
        "convolution at the FMA peak, or a threaded memcpy of the result. The error is Cuboid's "
        "largest, over the largest result. Served is the server's `compute_us`, in milliseconds."
    )
    bars = {g: {r.name: x for r in rs if (x := r.ratio(*PEERS))} for g, rs in groups.items()}
    title = "Cuboid's speed over the fastest peer of each workload"
    report.write(
        args,
        "kernels",
        ["Geometric means:", summary_table(groups), legend, times_table(rows, args.engines)],
        list(map(asdict, rows)),
        report.chart(title, bars) if any(bars.values()) else "",
    )


if __name__ == "__main__":
    main()
