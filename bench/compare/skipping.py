"""Measures what --skip_background saves on a real CT, and how many small lesions it loses."""

import argparse
import functools
import statistics
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import cuboid
from cuboid._importers import import_model

from . import report
from . import skipping_models as models
from .pipelines import CUBOID_PREDICT, TOOLS, measure, read_labels, set_up_commands
from .pipelines_inputs import CACHE, NNUNET, once
from .report import number

ROWS = ["spleen", "spleen-one-fold", "body", "lesions"]
LESION_SCAN_SIDE = 48


def folds_of(row: str) -> list[str]:
    return list("01234" if row == "spleen" else "012" if row == "lesions" else "0")


def prepared(row: str, args: argparse.Namespace) -> Path:
    """A folder to use as nnUNet_results, with the row's imported model in ROW/model."""
    target = row.removesuffix("-one-fold")

    def train(folder: Path) -> None:
        if target == "lesions":
            models.write_lesions(folder, args.scans)
        else:
            models.write_organ(folder, args.scans, target)

    results = once(args.cache / f"skipping-{target}", train)
    source = str(results / NNUNET)
    once(results / row, lambda folder: import_model(source, folder / "model", folds=folds_of(row)))
    return results


def label(
    client: cuboid.Client, ct: np.ndarray, affine: np.ndarray, **parameters: Any
) -> tuple[np.ndarray, cuboid.Stream]:
    labels = np.empty((1, 1, *ct.shape), np.uint8)
    with client.stream("model", ct[None, None], affine=affine, **parameters) as stream:
        for chunk in stream:
            labels[chunk.index] = chunk.data
    return labels[0, 0] > 0, stream


def dice(one: np.ndarray, other: np.ndarray) -> float:
    return float(2 * np.sum(one & other) / (one.sum() + other.sum()))


def time_organ(row: str, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """Whole commands, with and without the flag in turn."""
    ct, known, affine = models.load(args.scans)
    with cuboid.local(model_dir=folder / row) as client:
        _, stream = label(client, ct, affine, skip_background=True)
    with TemporaryDirectory() as scratch:
        (scans := Path(scratch, "scans")).mkdir()
        (scans / "ct_0000.nii.gz").symlink_to((args.scans / "ct.nii.gz").resolve())

        def timed(name: str, *command: object) -> float:
            words = [*command, "-i", scans, "-o", Path(scratch, name)]
            return measure(words, {"nnUNet_results": str(folder)}).seconds

        ours = [*CUBOID_PREDICT, "-m", folder / row / "model"]
        pairs = [
            (timed("usual", *ours), timed("skipping", *ours, "--skip_background"))
            for _ in range(args.repeats)
        ]
        tool = [TOOLS / "nnUNetv2_predict", "-d", 1, "-c", "3d_fullres", "-device", "cpu"]
        is_spleen = row.startswith("spleen")
        has_tool = is_spleen and not args.alone
        tool_seconds = timed("tool", *tool, "-f", *folds_of(row)) if has_tool else None
        found = functools.cache(lambda name: read_labels(Path(scratch, name)) > 0)
        return {
            "row": row,
            "passes": stream.passes,
            "passes_run": stream.passes - stream.passes_saved,
            "usual": statistics.median(usual for usual, _ in pairs),
            "skipping": statistics.median(skipping for _, skipping in pairs),
            "speed_up": statistics.median(usual / skipping for usual, skipping in pairs),
            "dice": dice(found("skipping"), found("usual")),
            "dice_with_scan": dice(found("usual"), known == models.SPLEEN) if is_spleen else None,
            "tool": tool_seconds,
            "dice_with_tool": dice(found("skipping"), found("tool")) if has_tool else None,
        }


def count_lesions(folder: Path, args: argparse.Namespace) -> list[dict[str, Any]]:
    """One lesion in each scan, since a neighbour that is seen could bring its windows in."""
    ct, known, affine = models.load(args.scans)
    random, places = np.random.default_rng(1), models.lesion_places(known)
    rows = []
    with cuboid.local(model_dir=folder / "lesions") as client:
        for sides in models.LESION_SIDES:
            counts: Counter[str] = Counter()
            for corner in random.choice(places, args.lesions):
                start = corner - random.integers(0, LESION_SCAN_SIDE - max(sides), 3)
                start = start.clip(0, np.array(ct.shape) - LESION_SCAN_SIDE)
                scan = ct[models.lesion_at(start, [LESION_SCAN_SIDE] * 3)].copy()
                lesion = models.lesion_at(corner - start, sides)
                scan[lesion] -= random.uniform(*models.LESION_CONTRAST)
                labels, stream = label(client, scan, affine, skip_background=True)
                counts.update(passes=stream.passes, saved=stream.passes_saved)
                # Whatever is labelled under the flag is labelled without it.
                is_kept = bool(labels[lesion].any())
                is_found = is_kept or bool(label(client, scan, affine)[0][lesion].any())
                counts.update(placed=1, found=is_found, lost=is_found and not is_kept)
            rows.append({"row": "lesions", "voxels": int(np.prod(sides)), **counts})
    return rows


def organ_table(rows: list[dict[str, Any]]) -> str:
    header = ["target", "passes", "usual", "skipping", "speed-up", "Dice with usual"]
    header += ["Dice with the scan's labels", "nnUNetv2_predict", "Dice with it"]

    def cells(row: dict[str, Any]) -> list[str]:
        one, two, three = (
            "–" if row[key] is None else f"{row[key]:.4f}"
            for key in ("dice", "dice_with_scan", "dice_with_tool")
        )
        times = [number(row[key], " s") for key in ("usual", "skipping")]
        times += [number(row["speed_up"], "×")]
        passes = f"{row['passes_run']} of {row['passes']}"
        return [row["row"], passes, *times, one, two, number(row["tool"], " s"), three]

    return report.table(header, list(map(cells, rows)))


def lesion_table(rows: list[dict[str, Any]]) -> str:
    keys = ["voxels", "placed", "found", "lost"]
    cells = [
        [*(str(int(row[key])) for key in keys), f"{row['saved'] / row['passes']:.0%}"]
        for row in rows
    ]
    return report.table([*keys, "passes saved"], cells)


def main() -> None:
    parser = report.make_parser(__doc__)
    add = parser.add_argument
    add("--scans", type=Path, required=True, help="has ct.nii.gz at 3 mm, and ct.labels.nii.gz")
    add("--only", type=report.names, default=ROWS, help=",".join(ROWS))
    add("--repeats", type=int, default=3, help="of each pair of commands")
    add("--lesions", type=int, default=50, help="of each size")
    add("--cache", type=Path, default=CACHE, help="for the trained models")
    add("--prepare", action="store_true", help="only fill the cache")
    add("--alone", action="store_true", help="time Cuboid without nnU-Net")
    args = parser.parse_args()
    if unknown := set(args.only) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    set_up_commands(args.threads)

    folders = {row: prepared(row, args) for row in args.only}
    if args.prepare:
        return
    organs = [time_organ(row, folders[row], args) for row in args.only if row != "lesions"]
    lesions = count_lesions(folders["lesions"], args) if "lesions" in folders else []
    tables = [organ_table(organs)] * bool(organs) + [lesion_table(lesions)] * bool(lesions)
    report.write(args, "skipping", tables, organs + lesions)
    if any(row["dice"] < 0.999 for row in organs):
        raise SystemExit("the Dice with the usual labels is under 0.999")


if __name__ == "__main__":
    main()
