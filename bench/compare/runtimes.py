"""Runs a model on each engine, set up as fast as it goes in FP32. Each is imported on first use."""

import ctypes
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# Runs once and gives the result, as something that np.asarray takes.
Runner = Callable[[], Any]

# Large pages for malloc and for PyTorch, as Cuboid asks for them itself.
PEER_ENVIRONMENT = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "THP_MEM_ALLOC_ENABLE": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


def keep_freed_memory() -> None:
    """Spares an engine that allocates each result the page faults of fresh memory."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)


def import_torch(threads: int) -> Any:
    import torch

    # MONAI decorates two classes with this, which recent versions of PyTorch lack.
    vars(torch.jit).setdefault("interface", lambda cls: cls)
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return torch


def onnxruntime_runner(model: bytes, x: np.ndarray, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    source, target = session.get_inputs()[0].name, session.get_outputs()[0].name
    binding = session.io_binding()
    binding.bind_cpu_input(source, x)
    y = None

    def run() -> Any:
        nonlocal y
        if y is None:
            (y,) = session.run([target], {source: x})
            binding.bind_output(target, "cpu", 0, y.dtype, y.shape, y.ctypes.data)
        else:
            session.run_with_iobinding(binding)
        return y

    return run


def import_openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # No usage reports.
    import openvino

    return openvino


def openvino_default_precision() -> str:
    """What OpenVINO computes in on this processor unless it is told, such as "f32" or "bf16"."""
    core = import_openvino().Core()
    return str(core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name())


def openvino_runner(model: bytes, x: np.ndarray, threads: int, precision: str = "f32") -> Runner:
    core = import_openvino().Core()
    network = core.read_model(model)
    network.reshape(x.shape)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        # Without it, OpenVINO leaves out the threads that share a core.
        "ENABLE_HYPER_THREADING": True,
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


def triton_runner(
    address: str, model: str, inputs: Mapping[str, np.ndarray], parameters: Mapping[str, Any]
) -> Callable[[], tuple[np.ndarray, float]]:
    """All that a tritonclient user does for a call. Gives the result, and compute_us in ms."""
    import tritonclient.grpc as triton
    from tritonclient.utils import np_to_triton_dtype

    client = triton.InferenceServerClient(address)

    def run() -> tuple[np.ndarray, float]:
        tensors = [
            triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for name, x in inputs.items()
        ]
        result = client.infer(model, tensors, parameters=dict(parameters))
        reply = result.get_response()
        milliseconds = reply.parameters["compute_us"].int64_param / 1e3
        return result.as_numpy(reply.outputs[0].name), milliseconds

    return run
