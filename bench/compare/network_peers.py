"""The worker for one engine and one network.

The folder holds NETWORK.onnx and x.npy, and gets the result as ENGINE.npy. `prepare` answers with
the peak memory in bytes: this whole process's or, for Cuboid, the server's.
Usage: network_peers FOLDER THREADS
"""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from . import runtimes
from .network_zoo import MESHNET, NEED_THEIR_SIZE, torch_module
from .worker import Timed, cuboid_server, peak_bytes, serve, timed

# Cuboid again, over its streaming API and in less memory than the whole volume's layers need.
LIMITED, MEMORY_LIMIT = "limited", "768M"
# Cuboid with precision=fast, and OpenVINO at the precision that it picks by itself.
FAST, OPENVINO_DEFAULT = "fast", "openvino_default"


def fastest_torch_module(name: str, folder: Path, x: np.ndarray, threads: int) -> tuple[Any, Any]:
    """The module and its input, in the memory format that is faster on a corner of the volume."""
    torch, module = runtimes.import_torch(threads), torch_module(name, folder, threads)

    def trial(layout: Any) -> float:
        part = x if name in NEED_THEIR_SIZE else x[..., :64, :64, :64]
        corner = torch.from_numpy(part).contiguous(memory_format=layout)
        module.to(memory_format=layout)
        run = timed(lambda: module(corner))
        return min(run(), run())

    channels_last = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
    layout = min(torch.contiguous_format, channels_last, key=trial)
    return module.to(memory_format=layout), torch.from_numpy(x).contiguous(memory_format=layout)


def peer_runner(
    engine: str, name: str, folder: Path, x: np.ndarray, threads: int
) -> runtimes.Runner:
    if engine == "pytorch":
        module, tensor = fastest_torch_module(name, folder, x, threads)
        return lambda: module(tensor)
    model = (folder / f"{name}.onnx").read_bytes()
    if engine == "onnxruntime":
        return runtimes.onnxruntime_runner(model, x, threads)
    precision = runtimes.openvino_default_precision() if engine == OPENVINO_DEFAULT else "f32"
    return runtimes.openvino_runner(model, x, threads, precision)


def cuboid_runner(engine: str, name: str, address: str, x: np.ndarray) -> runtimes.Runner:
    import cuboid

    client = cuboid.Client(address)
    parameters: dict[str, Any] = {"argmax": True} if name == MESHNET else {}
    if engine == FAST:
        parameters["precision"] = "fast"
    inputs = {next(model for model in client.models() if model.name == name).inputs[0].name: x}
    if engine == LIMITED:
        return lambda: client.run(name, inputs, **parameters)
    call = runtimes.triton_runner(address, name, inputs, parameters)
    return lambda: call()[0]


def main() -> None:
    folder, threads = Path(sys.argv[1]), int(sys.argv[2])

    def prepare(engine: str, name: str) -> tuple[Timed, float]:
        x = np.load(folder / "x.npy")
        if engine in ("cuboid", FAST, LIMITED):
            limit = ["--memory-limit", MEMORY_LIMIT] if engine == LIMITED else []
            server = cuboid_server("--model-dir", folder, "--threads", threads, *limit)
            address, pid = stack.enter_context(server)
            run = cuboid_runner(engine, name, address, x)
        else:
            run, pid = peer_runner(engine, name, folder, x, threads), os.getpid()
        y = run()
        peak = peak_bytes(pid)
        y = np.asarray(y)
        # The peers' argmax is not timed.
        np.save(
            folder / engine, y.argmax(1, keepdims=True) if name == MESHNET and y.shape[1] > 1 else y
        )
        # Only now, since it trades memory for speed.
        runtimes.keep_freed_memory()
        return timed(run), peak

    with ExitStack() as stack:
        serve(prepare)


if __name__ == "__main__":
    main()
