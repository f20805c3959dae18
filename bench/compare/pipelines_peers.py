"""Starts those peers of `bench/run pipelines` that need more than their plain command.

Usage: python -m compare.pipelines_peers monai ARGUMENTS...   those of `python -m monai.bundle`
       python -m compare.pipelines_peers totalsegmentator ARGUMENTS...
       python -m compare.pipelines_peers openvino NETWORK.onnx ARGUMENTS...   nnUNetv2_predict's

The first two run unchanged, once `import_torch` has supplied a decorator that PyTorch has dropped.
"""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np

from .runtimes import import_torch, openvino_runner


def nnunet_on_openvino(network: Path, threads: int) -> None:
    """nnUNetv2_predict for one fold, with nothing replaced but the network's forward pass."""
    torch = import_torch(threads)
    from nnunetv2.inference import predict_from_raw_data as nnunet

    initialize = nnunet.nnUNetPredictor.initialize_from_trained_model_folder

    def initialize_and_replace(self: Any, *arguments: Any, **options: Any) -> None:
        initialize(self, *arguments, **options)
        window = np.empty((1, 1, *self.configuration_manager.patch_size), np.float32)
        run = openvino_runner(network.read_bytes(), window, threads)

        def forward(x: Any) -> Any:
            window[...] = x.numpy()
            return torch.tensor(run())

        self.network.forward = forward

    nnunet.nnUNetPredictor.initialize_from_trained_model_folder = initialize_and_replace
    nnunet.predict_entry_point()


if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    peer = sys.argv.pop(1)
    if peer == "openvino":
        nnunet_on_openvino(Path(sys.argv.pop(1)), cores)
    else:
        import_torch(cores)
        module = "monai.bundle" if peer == "monai" else "totalsegmentator.bin.TotalSegmentator"
        runpy.run_module(module, run_name="__main__")
