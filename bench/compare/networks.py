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
from .network_peers import FAST, LIMITED, MEMORY_LIMIT, OPENVINO_DEFAULT
from .network_zoo import GROUPS, INPUT_SHAPES, MESHNET
from .report import TITLES, number
from .runtimes import PEER_ENVIRONMENT, openvino_default_precision
from .worker import Worker

PEERS = ["onnxruntime", "openvino", "pytorch"]
OURS = ["cuboid", FAST, LIMITED]


@dataclass
class Result:
    milliseconds: list[float]
    peak_bytes: float
    # The largest error over the largest score or, for labels, the share that differ.
    difference: float

    @property
    def best(self) -> float:
        return min(self.milliseconds)


def write_problem(name: str, folder: Path, args: argparse.Namespace) -> None:
    if name == MESHNET:
        shutil.copyfile(args.brain / f"{name}.onnx", folder / f"{name}.onnx")
        scan = np.asarray(nibabel.load(args.brain / "t1.nii.gz").dataobj, np.float32)  # type: ignore
        x = (scan / scan.max())[None, None]
    else:
        exports = args.exports or folder
        if not (exports / f"{name}.onnx").exists():
            exports.mkdir(parents=True, exist_ok=True)
            network_zoo.export(name, exports, args.threads)
        if args.exports:
            shutil.copy(exports / f"{name}.onnx", folder)
        x = network_zoo.random_volume(INPUT_SHAPES[name])
    np.save(folder / "x", np.ascontiguousarray(x[..., : args.crop, : args.crop, : args.crop]))


def difference(name: str, folder: Path, engine: str) -> float:
    got, want = np.load(folder / f"{engine}.npy"), np.load(folder / "onnxruntime.npy")
    if name == MESHNET:
        value, limit = np.mean(got != want), 1e-3 if engine == FAST else 1e-4
    else:
        value, limit = (
            np.abs(got - want).max() / np.abs(want).max(),
            1e-2 if engine == FAST else 2e-4,
        )
    if got.shape != want.shape or not value <= limit:
        print(f"{engine} differs from ONNX Runtime on {name} by {value:.1e}", file=sys.stderr)
        if engine in OURS:
            raise SystemExit(1)
    return float(value)


def measure(name: str, args: argparse.Namespace) -> dict[str, Result]:
    results, workers = {}, {}
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        write_problem(name, folder, args)
        command = [sys.executable, "-m", "compare.network_peers", folder, args.threads]
        engines = [*PEERS, "cuboid", FAST, *[LIMITED] * (name == MESHNET)]
        for engine in [*engines, *[OPENVINO_DEFAULT] * (openvino_default_precision() != "f32")]:
            env = {} if engine in OURS else PEER_ENVIRONMENT
            workers[engine] = stack.enter_context(Worker(command, env))
            peak = workers[engine].prepare(engine, name)
            assert peak
            results[engine] = Result([], peak, difference(name, folder, engine))
        for _ in range(args.rounds):
            for engine, result in results.items():
                # A peer that far behind after a warm run cannot be the fastest.
                times = result.milliseconds
                if not (engine in PEERS and times and result.best > 1.5 * fastest_peer(results)):
                    times += workers[engine].run(engine, 3 if times and result.best < 1000 else 1)
    print(name, *(f"{e}={number(r.best)}" for e, r in results.items()), flush=True)
    return {OPENVINO_DEFAULT: results["openvino"], **results}


def fastest_peer(results: dict[str, Result]) -> float:
    return min(results[peer].best for peer in PEERS)


def cost(result: Result) -> str:
    return f"{number(result.best / 1e3)} s, {result.peak_bytes / 2**20:.0f} MiB"


def exact_table(group: dict[str, dict[str, Result]]) -> str:
    rows = []
    for name, results in group.items():
        for ours in filter(results.__contains__, ("cuboid", LIMITED)):
            note = f", streamed with `--memory-limit {MEMORY_LIMIT}`" if ours == LIMITED else ""
            ratio = number(fastest_peer(results) / results[ours].best, "×")
            costs = [cost(results[engine]) for engine in [ours, *PEERS]]
            rows.append([f"`{name}`{note}", *costs, ratio, f"{results[ours].difference:.1e}"])
    mean = geometric_mean(fastest_peer(each) / each["cuboid"].best for each in group.values())
    rows.append(["geometric mean", *[""] * 4, number(mean, "×"), ""])
    titles = [TITLES[engine] for engine in ["cuboid", *PEERS]]
    return report.table(["network", *titles, "speed-up", "difference"], rows)


def default_table(group: dict[str, dict[str, Result]]) -> str:
    """Both precisions beside OpenVINO as its users run it."""

    def lead(results: dict[str, Result], ours: str) -> float:
        return results[OPENVINO_DEFAULT].best / results[ours].best

    rows = []
    for name, results in group.items():
        cells = [f"`{name}`"]
        for engine in (OPENVINO_DEFAULT, FAST):
            cells += [cost(results[engine]), f"{results[engine].difference:.1e}"]
        rows.append([*cells, *(number(lead(results, ours), "×") for ours in ("cuboid", FAST))])
    means = (geometric_mean(lead(each, ours) for each in group.values()) for ours in OURS[:2])
    rows.append(["geometric mean", *[""] * 4, *(number(mean, "×") for mean in means)])
    header = ["network", f"OpenVINO's default ({openvino_default_precision()})", "difference"]
    header += ["`precision=fast`", "difference", "speed-up, exact", "speed-up, fast"]
    return report.table(header, rows)


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("--only", type=report.names, default=[*INPUT_SHAPES, MESHNET])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--exports", type=Path, help="a folder that keeps the ONNX files")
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
    parts, speedups = [], {}
    for title, names in GROUPS.items():
        if group := {name: everything[name] for name in names if name in everything}:
            parts += [exact_table(group), default_table(group)]
            speedups[title] = {n: fastest_peer(r) / r["cuboid"].best for n, r in group.items()}
    legend = (
        "Best time, and the peak resident memory of the server or of the peer's process. The "
        "difference is from ONNX Runtime: the largest over the largest score or, for "
        f"`{MESHNET}`, the share of labels."
    )
    report.write(
        args,
        "networks",
        [*parts, legend],
        {name: {e: asdict(r) for e, r in results.items()} for name, results in everything.items()},
        report.chart("Cuboid's speed through gRPC over the fastest peer in process", speedups),
    )


if __name__ == "__main__":
    main()
