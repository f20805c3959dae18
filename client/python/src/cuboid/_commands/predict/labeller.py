"""Takes one case from its files to its results: whole if it fits, and else in blocks."""

import argparse
import contextlib
import functools
import importlib.util
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cuboid import _formats as formats
from cuboid._client.client import Client, ModelInfo
from cuboid._client.errors import ResourceExhausted
from cuboid._client.progress import Progress
from cuboid._client.reading import Overrides, PlacedScan, place
from cuboid._client.report import Report
from cuboid._client.scan import Scan, sizes
from cuboid._client.tensors import TensorInfo, byte_count

from . import extras
from .blocks.workspace import discard_unfinished, is_unfinished
from .budget import Budget, obstacle
from .cases import Case
from .classes import Classes
from .model import Model
from .report import CaseProgress
from .servers import Workers
from .staging import staged


@dataclass(frozen=True)
class Served:
    """What is known of the model once a server has loaded it."""

    info: ModelInfo
    classes: Classes
    parameters: Mapping[str, Any]


def fits_one_request(scan: Scan) -> bool:
    """By the server's limits, whatever its memory."""
    return max(scan.shape) <= 2**16 and math.prod(scan.shape[2:]) < 2**31 - 1


@dataclass(frozen=True)
class Labeller:
    given: argparse.Namespace
    model: Model
    budget: Budget

    def label(
        self,
        case: Case,
        served: Callable[[], Served],
        workers: Workers,
        progress: CaseProgress,
        in_pieces: bool = False,
    ) -> None:
        """The files are read while the model loads, and only placing them waits for `served`."""
        if case.problem:
            raise ValueError(case.problem)
        start = time.monotonic()
        reports = self._read(case, in_pieces)
        job = _Job(self, case, reports, served(), workers, progress)
        read = time.monotonic()
        labelled = job.run(in_blocks=in_pieces)
        if self.given.verbose:
            scan = job.source.scan
            progress.say(
                f"{sizes(scan.shape[:1:-1])} voxels of {sizes(scan.spacing)} mm, read in "
                f"{read - start:.2f} s, labelled {labelled - read:.2f} s later, written in "
                f"{time.monotonic() - labelled:.2f} s"
            )

    def _read(self, case: Case, in_pieces: bool) -> list[Report]:
        options = formats.Options(self.given.series, self.given.pet, *self.budget.scan_room(case))
        if not in_pieces or obstacle(case):
            try:
                return formats.read(case.channels, options)
            except formats.TooLarge as error:
                if advice := obstacle(case):
                    raise ValueError(f"{error}. {advice}") from None
        if self.budget.limit:
            why = f"{options.why}. Store it in smaller ones"
            options = replace(options, room=self.budget.pieces // 3, why=why)
        else:
            options = replace(options, room=math.inf)
        return formats.read(case.channels, replace(options, in_pieces=True))


class _Job:
    def __init__(
        self,
        labeller: Labeller,
        case: Case,
        reports: Sequence[Report],
        served: Served,
        workers: Workers,
        progress: CaseProgress,
    ) -> None:
        given, info = labeller.given, served.info
        self._given, self._model, self._budget = given, labeller.model, labeller.budget
        self._case, self._reports, self._served = case, reports, served
        self._workers, self._progress = workers, progress
        self._is_held = isinstance(reports[0].channels[0], np.ndarray)
        overrides = Overrides(given.spacing, given.orientation, given.model_orientation)
        self.source: PlacedScan = place(reports, info.reading, len(info.channel_names), overrides)
        if case.volumes and self.source.dispute:
            raise ValueError(f"--volumes needs the voxel's size, but {self.source.dispute}")
        self._legend = formats.Legend(
            self._model.name,
            served.classes.legend(),
            info.outputs[0].dtype,
            names_in_header=info.reading.get("reader") == "TotalSegmentator",
            destination=case.labels,
            as_slices=given.slices,
        )
        formats.check_writable(case.labels, self.source, self._legend)
        if case.preview:  # Now, since its library may be missing.
            from . import preview  # noqa: F401
        wanted, found = info.channel_names, len(self.source.scan.channels)
        if found != len(wanted):
            raise ValueError(
                f"the model takes {len(wanted)} channel{'s' * (len(wanted) != 1)} "
                f"({', '.join(wanted)}), but the case has {found}: "
                + ", ".join(path.name for path in case.channels)
            )

    def run(self, in_blocks: bool) -> float:
        """Gives the time at which the labels were known."""
        case, labelled = self._case, None
        if case.probabilities or (
            self._is_held and not in_blocks and fits_one_request(self.source.scan)
        ):
            try:
                labelled = self._run_whole()
            except ResourceExhausted as error:
                if case.probabilities:
                    raise ValueError(f"{error}, or leave out --save_probabilities") from None
                if not importlib.util.find_spec("zarr"):
                    advice = "or install cuboid-client[formats] to label it in blocks"
                    raise ValueError(f"{error}, {advice}") from None
        labelled = labelled or self._run_in_blocks()
        formats.announce(case.labels, self.source)
        return labelled

    def _run_whole(self) -> float:
        case, scan = self._case, self.source.for_model
        with contextlib.ExitStack() as stack:
            # Entered first and so moved into place last: a case with labels has all its results.
            labels_path = stack.enter_context(staged(case.labels))
            places = _stage_extras(case, stack)
            scratch = stack.enter_context(tempfile.TemporaryFile(dir=labels_path.parent))
            results = self._workers.run(functools.partial(self._request, scratch))
            labelled, labels = time.monotonic(), results["labels"][0, 0]
            formats.write(labels_path, labels, self.source, self._legend)
            if case.probabilities:
                reader = self._served.info.reading.get("reader", "")
                probabilities = results["probabilities"][0]
                extras.write_probabilities(places[case.probabilities], probabilities, scan, reader)
            self._write_extras(labels, places)
        if is_unfinished(case.labels):
            discard_unfinished(case.labels)
        return labelled

    def _request(self, scratch: Any, client: Client) -> dict[str, Any]:
        with client.stream(
            self._workers.name,
            self.source.for_model,
            outputs=["labels", "probabilities"] if self._case.probabilities else ["labels"],
            progress=lambda progress: self._progress.advance(_share_done(progress)),
            **self._served.parameters,
        ) as stream:
            results = {output.name: _room_for(output, scratch) for output in stream.outputs}
            for chunk in stream:
                results[chunk.name][chunk.index] = chunk.data
        if self._given.skip_background and self._given.verbose:
            self._progress.say(
                f"ran {stream.passes - stream.passes_saved} of {stream.passes} passes"
            )
        return results

    def _run_in_blocks(self) -> float:
        from cuboid._formats.label_image import LabelImage
        from cuboid._formats.pieces import StoredLabels

        from .blocks.case import fingerprint, publish, workspace_for
        from .blocks.run import BlockRun
        from .blocks.volume import Volume

        case, given, progress, workers = self._case, self._given, self._progress, self._workers
        scan = Scan(self.source.for_model.channels, self.source.for_model.affine)
        room = self._budget.room_for_blocks(math.prod(scan.shape[2:]) * self._is_held)
        chunk = getattr(self._reports[0].channels[0], "chunks", (1, 1, 1))
        each_block = room // (workers.tasks_at_once if workers.is_here else 1)
        volume = Volume(workers.name, self._served.parameters, scan, chunk, each_block)
        folder = None if given.server else self._model.folder
        sources = [*case.channels, *([folder] if folder else [])]
        settings = {
            **self._served.parameters,
            "model": asdict(self._served.info),
            "series": given.series,
        }
        mark = fingerprint(sources, scan, settings | {"pet": given.pet, "spacing": given.spacing})
        is_zarr = formats.ending(case.labels) == ".zarr"
        image = LabelImage(case.labels, self.source) if is_zarr else None

        def unpack() -> None:
            for number, report in enumerate(self._reports):
                if report.unpack:
                    progress.begin(f"inflating {report.name}")
                    report.unpack(workspace.folder / f"scan-{number}", progress.advance)

        with contextlib.ExitStack() as stack:
            workspace = stack.enter_context(
                workspace_for(case.labels, mark, given.continue_prediction, progress)
            )
            run = BlockRun(volume, workspace, workers, progress)
            labels_path = stack.enter_context(staged(case.labels))
            with contextlib.ExitStack() as first:
                places = _stage_extras(case, first)
                array = run.label(given.block_size and given.block_size[::-1], image, unpack)
                labelled = time.monotonic()
                progress.begin("writing")
                stored = StoredLabels(array, room, labels_path.parent, progress.advance)
                labels = array[...] if self._is_held else stored
                if image:
                    image.describe(run.folder, self._legend)
                else:
                    formats.write(labels_path, labels, self.source, self._legend)
                self._write_extras(labels, places)
                workspace.require_ours()
            if image:
                publish(run.folder, case.labels, workspace)
        if given.verbose and run.passes.any():
            blocks = "1 block" if len(run.blocks) == 1 else f"{len(run.blocks)} blocks"
            progress.say(
                f"ran {run.passes[0] - run.passes[1]} of {run.passes[0]} passes, in "
                f"{blocks} of {sizes(run.blocks.size[::-1])} voxels"
            )
        return labelled

    def _write_extras(self, labels: formats.Labels, places: Mapping[Path, Path]) -> None:
        case, source, classes = self._case, self.source, self._served.classes
        if case.volumes:
            extras.write_volumes(places[case.volumes], labels, source, classes)
        if case.class_files:
            extras.write_class_files(case.class_files, labels, source, classes)
        if case.preview:
            from .preview import write_preview

            assert isinstance(labels, np.ndarray)
            names = self._legend.label_names
            write_preview(places[case.preview], labels, source.scan, names, source.oriented)


def _stage_extras(case: Case, stack: contextlib.ExitStack) -> dict[Path, Path]:
    """Where to write each. A place that cannot be written fails now, before the computing."""
    files = [path for path in (case.probabilities, case.volumes, case.preview) if path]
    if folders := [path for path in files if path.is_dir()]:
        raise ValueError(f"{folders[0]} is a folder, and a file is to be written there")
    if case.class_files:
        stack.enter_context(staged(case.class_files / "trial"))  # Nothing is written to it.
    return {path: stack.enter_context(staged(path)) for path in files}


def _room_for(output: TensorInfo, scratch: Any) -> np.ndarray:
    """Probabilities can be a hundred times the scan's size, so they wait on disk."""
    if output.name == "labels":
        return np.empty(output.shape, output.dtype)
    # A full disk is an error here, where in a mapped file it would be a fatal signal.
    if sys.platform == "linux":
        os.posix_fallocate(scratch.fileno(), 0, byte_count(output))
    else:
        scratch.seek(0)
        for _ in range(0, byte_count(output), 1 << 20):
            scratch.write(bytes(1 << 20))
        scratch.flush()
    return np.memmap(scratch, output.dtype, "r+", shape=output.shape)


def _share_done(progress: Progress) -> float:
    """The upload alone says nothing about the time left."""
    return progress.fraction if progress.windows_done or progress.received else 0
