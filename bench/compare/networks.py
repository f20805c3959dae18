"""Times whole networks: Cuboid as tritonclient sees it, and the peers in their own process.

The engines take turns and each one's best time counts. Results are checked against ONNX Runtime's.
"""

import argparse
import shutil
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import nibabel
import numpy as np

from . import ROOT, network_zoo, report
from .network_peers import LIMITED, MEMORY_LIMIT
from .network_zoo import INPUT_SHAPES, MESHNET
from .report import TITLES, number
from .runtimes import PEER_ENVIRONMENT
from .worker import Worker

PEERS = ["onnxruntime", "openvino", "pytorch"]


@dataclass
class Result:
    milliseconds: list[float]
    peak_bytes: float
    # The largest error over the largest score or, for labels, the share that differ.
    difference: float


def write_problem(name: str, folder: Path, args: argparse.Namespace) -> None:
    if name == MESHNET:
        shutil.copyfile(args.brain / f"{name}.onnx", folder / f"{name}.onnx")
        scan = np.asarray(nibabel.load(args.brain / "t1.nii.gz").dataobj, np.float32)  # type: ignore
        x = (scan / scan.max())[None, None]
    else:
        network_zoo.export(name, folder, args.threads)
        x = network_zoo.random_volume(INPUT_SHAPES[name])
    np.save(folder / "x", np.ascontiguousarray(x[..., : args.crop, : args.crop, : args.crop]))


def difference(name: str, folder: Path, engine: str) -> float:
    got, want = np.load(folder / f"{engine}.npy"), np.load(folder / "onnxruntime.npy")
    if name == MESHNET:
        value, limit = np.mean(got != want), 1e-4
    else:
        value, limit = np.abs(got - want).max() / np.abs(want).max(), 2e-4
    if got.shape != want.shape or not value <= limit:
        print(f"{engine} differs from ONNX Runtime on {name} by {value:.1e}", file=sys.stderr)
        if engine not in PEERS:
            raise SystemExit(1)
    return float(value)


def measure(name: str, args: argparse.Namespace) -> dict[str, Result]:
    results, workers = {}, {}
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        write_problem(name, folder, args)
        command = [sys.executable, "-m", "compare.network_peers", folder, args.threads]
        for engine in [*PEERS, "cuboid", *[LIMITED] * (name == MESHNET)]:
            env = PEER_ENVIRONMENT if engine in PEERS else {}
            workers[engine] = stack.enter_context(Worker(command, env))
            peak = workers[engine].prepare(engine, name)
            assert peak
            results[engine] = Result([], peak, difference(name, folder, engine))
        for _ in range(args.rounds):
            for engine, result in results.items():
                # A peer that far behind after a warm run cannot be the fastest.
                times = result.milliseconds
                if not (engine in PEERS and times and min(times) > 1.5 * fastest_peer(results)):
                    times += workers[engine].run(engine, 1 if name == MESHNET else 3)
    print(name, *(f"{e}={number(min(r.milliseconds))}" for e, r in results.items()), flush=True)
    return results


def fastest_peer(results: dict[str, Result]) -> float:
    return min(time for peer in PEERS for time in results[peer].milliseconds)


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("--only", type=report.names, default=[*INPUT_SHAPES, MESHNET])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--crop", type=int, help="cuts the inputs to this side, for a quick try")
    parser.add_argument(
        "--brain",
        type=Path,
        default=ROOT.parent / "shared" / "brain",
        help=f"a folder with {MESHNET}.onnx and t1.nii.gz",
    )
    args = parser.parse_args()
    if not set(args.only) <= {*INPUT_SHAPES, MESHNET}:
        parser.error(f"the networks are {', '.join(INPUT_SHAPES)} and {MESHNET}")
    if MESHNET in args.only and not args.brain.is_dir():
        print(f"Leaving out {MESHNET}: there is no {args.brain}. See --brain.")
        args.only.remove(MESHNET)

    everything = {name: measure(name, args) for name in args.only}
    rows, speedups = [], {}
    for name, results in everything.items():
        for ours in filter(results.__contains__, ("cuboid", LIMITED)):
            ratio = fastest_peer(results) / min(results[ours].milliseconds)
            if ours == "cuboid":
                speedups[name] = ratio
            cells = [
                f"{number(min(r.milliseconds) / 1e3)} s, {r.peak_bytes / 2**20:.0f} MiB"
                for r in map(results.__getitem__, [ours, *PEERS])
            ]
            label = f"`{name}`" + f", streamed with `--memory-limit {MEMORY_LIMIT}`" * (
                ours == LIMITED
            )
            rows.append([label, *cells, number(ratio, "×"), f"{results[ours].difference:.1e}"])
    header = ["network", *(TITLES[e] for e in ["cuboid", *PEERS]), "speed-up", "difference"]
    legend = (
        "Best time, and the peak resident memory of the server or of the peer's process. The "
        "difference is from ONNX Runtime: the largest over the largest score or, for "
        f"`{MESHNET}`, the share of labels. The speed-up is over the fastest peer; its geometric "
        f"mean is {geometric_mean(speedups.values()):.2f}×."
    )
    report.write(
        args,
        "networks",
        [report.table(header, rows), legend],
        {name: {e: asdict(r) for e, r in results.items()} for name, results in everything.items()},
        report.chart(
            "Cuboid's speed through gRPC over the fastest peer in process", {"": speedups}
        ),
    )


if __name__ == "__main__":
    main()
