"""The benchmark networks, as PyTorch modules and as ONNX files with the same weights."""

from pathlib import Path
from typing import Any

import numpy as np

from .runtimes import import_torch

# A trained network that is read from a folder. The others have seeded random weights.
MESHNET = "meshnet18"

INPUT_SHAPES = {
    "nnunet": (1, 1, 96, 96, 96),
    "monai_unet": (1, 1, 160, 160, 160),
    "segresnet": (1, 4, 96, 96, 96),
    "r3d_18": (1, 3, 16, 112, 112),
    "swin_unetr": (1, 1, 96, 96, 96),
    "unetr": (1, 1, 96, 96, 96),
    "mednext_s": (1, 1, 96, 96, 96),
    "nnunet_2d": (1, 1, 512, 512),
    "s3d": (1, 3, 16, 224, 224),
}
NEED_THEIR_SIZE = {"unetr", "nnunet_2d", "s3d"}
# Each group has a geometric mean of its own.
GROUPS = {
    "classic": ["nnunet", "monai_unet", "segresnet", "r3d_18", MESHNET],
    "recent": ["swin_unetr", "unetr", "mednext_s", "nnunet_2d", "s3d"],
}


def _construct(name: str) -> Any:
    if name in ("r3d_18", "s3d"):
        from torchvision.models import video

        return getattr(video, name)()
    from monai.networks.nets import UNETR, DynUNet, MedNeXtS, SegResNet, SwinUNETR, UNet

    if name == "swin_unetr":
        return SwinUNETR(in_channels=1, out_channels=14, feature_size=48)
    if name == "unetr":
        return UNETR(in_channels=1, out_channels=14, img_size=INPUT_SHAPES[name][2:])
    if name == "mednext_s":
        return MedNeXtS(spatial_dims=3, in_channels=1, out_channels=14)
    if name == "nnunet_2d":
        widths = [min(32 << level, 512) for level in range(8)]
        return DynUNet(2, 1, 14, [3] * 8, [1] + [2] * 7, [2] * 7, widths)
    shared = {"spatial_dims": 3, "in_channels": INPUT_SHAPES[name][1]}
    if name == "segresnet":
        return SegResNet(**shared, init_filters=16, out_channels=3)
    if name == "monai_unet":
        widths = [16 << level for level in range(5)]
        return UNet(
            **shared,
            out_channels=2,
            channels=widths,
            strides=[2] * 4,
            num_res_units=2,
            norm="batch",
        )
    return DynUNet(
        **shared,
        out_channels=14,
        filters=[min(32 << level, 320) for level in range(5)],
        kernel_size=[3] * 5,
        strides=[1] + [2] * 4,
        upsample_kernel_size=[2] * 4,
    )


def _chain_from_onnx(torch: Any, path: Path) -> Any:
    """MeshNet is a plain chain of convolutions and activations."""
    import onnx

    graph = onnx.load(path).graph
    constants = {c.name: torch.tensor(onnx.numpy_helper.to_array(c)) for c in graph.initializer}
    layers = []
    for node in graph.node:
        if node.op_type != "Conv":
            layers.append({"Elu": torch.nn.ELU, "Relu": torch.nn.ReLU}[node.op_type](inplace=True))
            continue
        weight, bias = (constants[name] for name in node.input[1:])
        lists = {attribute.name: tuple(attribute.ints) for attribute in node.attribute}
        outputs, inputs, *kernel = weight.shape
        layers.append(
            torch.nn.Conv3d(inputs, outputs, kernel, 1, lists["pads"][:3], lists["dilations"])
        )
        layers[-1].load_state_dict({"weight": weight, "bias": bias})
    return torch.nn.Sequential(*layers)


def torch_module(name: str, models: Path, threads: int) -> Any:
    torch = import_torch(threads)
    if name == MESHNET:
        return _chain_from_onnx(torch, models / f"{name}.onnx").eval()
    torch.manual_seed(1)
    module = _construct(name).eval()
    # Normalisations start as the identity, which an engine could get wrong unnoticed.
    for vector in (p for p in module.parameters() if p.dim() == 1):
        vector += torch.empty_like(vector).uniform_(-0.2, 0.2)
    return module


def export(name: str, models: Path, threads: int) -> None:
    torch, shape = import_torch(threads), INPUT_SHAPES[name]
    has_open_sizes = name in GROUPS["classic"]
    torch.onnx.export(
        torch_module(name, models, threads),
        torch.zeros(*shape[:2], 32, 32, 32) if has_open_sizes else torch.zeros(shape),
        models / f"{name}.onnx",
        input_names=["input"],
        dynamic_axes={"input": dict(zip((0, 2, 3, 4), "ndhw"))} if has_open_sizes else None,
        opset_version=17,
        dynamo=False,
    )


def random_volume(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)
