"""Networks from outside the tests' own environment, for scripts/check-exports."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from skimage import data

import cuboid
import torch_networks
from onnx_graphs import assert_matches, onnx_runtime, without_erfc

pytestmark = [pytest.mark.exports, pytest.mark.filterwarnings("ignore")]


def trained_network(name):
    if name == "resnet18":
        import timm

        return timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    import transformers

    return transformers.AutoModel.from_pretrained("facebook/dinov2-small")


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["resnet18", "dinov2"])
def test_trained_weights(start_server, tmp_path, name, exporter):
    """Their activations have outliers, which random weights and inputs lack."""
    torch = torch_networks.import_torch()
    photograph = data.astronaut()[32:480:2, 32:480:2].transpose(2, 0, 1)[None]
    feeds = {"input": np.ascontiguousarray((photograph / 255 - 0.45) / 0.225, np.float32)}
    path = tmp_path / "net.onnx"
    example = (torch.tensor(feeds["input"]),)
    options = {"input_names": ["input"], "dynamo": exporter == "dynamo", "verbose": False}
    torch.onnx.export(trained_network(name).eval(), example, path, **options)
    expected, profiles = onnx_runtime(path, feeds), []
    with cuboid.Client(start_server("--model-dir", tmp_path).address, attempts=1) as client:
        assert_matches(client.run("net", feeds, profile=profiles.append), expected)
        assert_matches(client.run("net", feeds, precision="fast"), expected, 1e-2)
    kinds = {node.kind for node in profiles[0].nodes}
    assert name != "dinov2" or (kinds >= {"Attention", "LayerNorm"} and "MatMul" not in kinds)


def test_keras_networks(start_server, tmp_path):
    script = Path(__file__).with_name("keras_networks.py")
    subprocess.run([os.environ["CUBOID_KERAS_PYTHON"], script, tmp_path], check=True)
    sides = {"unet": (12, 16, 20), "image_unet": (36, 44), "transformer": (16, 16, 16)}
    with cuboid.Client(start_server("--model-dir", tmp_path).address, attempts=1) as client:
        for name, size in sides.items():
            feeds = {"input": np.random.default_rng(0).standard_normal((2, *size, 2), np.float32)}
            expected = onnx_runtime(without_erfc(onnx.load(tmp_path / f"{name}.onnx")), feeds)
            profiles = []
            assert_matches(client.run(name, feeds, profile=profiles.append), expected)
            kinds = {node.kind for node in profiles[0].nodes}
            if name == "transformer":
                assert kinds >= {"Attention", "LayerNorm"}, str(profiles[0])
                assert not kinds & {"MatMul", "Elementwise"}, str(profiles[0])
