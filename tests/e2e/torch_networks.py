"""MONAI's and torchvision's networks, as each of PyTorch's exporters writes them.

Most are narrower or shallower than their defaults, which changes their size and none of their
operators.
"""

import os
import runpy
import sys
from unittest import mock

import numpy as np

CUBE = (1, 1, 32, 32, 32)
CLIP = (1, 3, 8, 32, 32)


def dints(nets):
    """With a random choice of paths and cells, as a search would leave it."""
    paths, cells = np.ones((2, 4), int), np.arange(8).reshape(2, 4) % 5
    space = nets.TopologyInstance([paths, cells], channel_mul=0.25, num_blocks=2, num_depths=2)
    return nets.DiNTS(space, 1, 2)


def mvit(video):
    """Version 2, with relative positions and pooled attention."""
    block = video.mvit.MSBlockConfig
    pooling = [[3] * 3, [3] * 3]
    blocks = [block(1, 16, 16, *pooling, [1] * 3, [1, 4, 4])]
    blocks += [block(2, 16, 32, *pooling, [1, 2, 2], [1, 2, 2])]
    return video.MViT(CLIP[3:], CLIP[2], blocks, True, False, True, True, num_classes=5)


# name -> (constructor, given monai.networks.nets and torchvision.models.video; input shape)
NETWORKS = {
    "dynunet": (
        lambda m, _: m.DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2] * 2, [8, 16, 24], res_block=True),
        CUBE,
    ),
    "unet": (lambda m, _: m.UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=2), CUBE),
    "segresnet": (
        lambda m, _: m.SegResNet(3, 16, 2, 3, blocks_down=(1, 1), blocks_up=(1,)),
        (1, 2, 16, 24, 32),
    ),
    "segresnet_ds": (lambda m, _: m.SegResNetDS(3, 8, blocks_down=(1, 1, 1)), CUBE),
    "basic_unet": (lambda m, _: m.BasicUNet(features=(4, 4, 8, 8, 16, 4)), (1, 1, 33, 34, 37)),
    "basic_unet_plus_plus": (lambda m, _: m.BasicUNetPlusPlus(features=(4, 4, 8, 8, 16, 4)), CUBE),
    "attention_unet": (lambda m, _: m.AttentionUnet(3, 1, 2, (4, 8, 16), (2, 2)), CUBE),
    "vnet": (lambda m, _: m.VNet(), (1, 1, 16, 16, 16)),
    "highresnet": (lambda m, _: m.HighResNet(), (1, 1, 12, 16, 20)),
    "densenet": (lambda m, _: m.DenseNet(3, 1, 2, 8, 4, (2, 2, 2)), CUBE),
    "resnet": (lambda m, _: m.resnet10(n_input_channels=1, widen_factor=0.125), CUBE),
    "resnet_shortcut_a": (
        lambda m, _: m.resnet10(n_input_channels=1, widen_factor=0.125, shortcut_type="A"),
        CUBE,
    ),
    "se_resnext": (lambda m, _: m.SEResNext50((1, 1, 1, 1), spatial_dims=3, in_channels=1), CUBE),
    "efficientnet": (lambda m, _: m.EfficientNetBN("efficientnet-b0", False, False, 3, 1, 2), CUBE),
    "flexible_unet": (lambda m, _: m.FlexibleUNet(1, 2, "resnet10", spatial_dims=3), CUBE),
    "ahnet": (lambda m, _: m.AHNet((1, 1, 1, 1), psp_block_num=1), CUBE),
    "mednext": (
        lambda m, _: m.MedNeXt(3, 4, blocks_down=(1, 1), blocks_bottleneck=1, blocks_up=(1, 1)),
        (1, 1, 16, 16, 16),
    ),
    "autoencoder": (lambda m, _: m.AutoEncoder(3, 1, 1, (4, 8), (2, 2)), CUBE),
    "classifier": (
        lambda m, _: m.Classifier(CUBE[1:], 3, (4, 8), (2, 2), last_act="softmax"),
        CUBE,
    ),
    "regunet": (lambda m, _: m.RegUNet(3, 1, 4, 2), CUBE),
    "localnet": (lambda m, _: m.LocalNet(3, 1, 4, (0, 1, 2)), CUBE),
    "voxelmorph_unet": (
        lambda m, _: m.VoxelMorphUNet(3, 2, 8, (4, 8, 8, 8), (8,)),
        (1, 2, 16, 16, 16),
    ),
    "unetr": (lambda m, _: m.UNETR(1, 2, CUBE[2:], 4, 16, 32, 2), CUBE),
    "vit": (lambda m, _: m.ViT(1, CUBE[2:], 16, 24, 32, 2, 2, "perceptron", "sincos", True), CUBE),
    "swin_unetr": (
        lambda m, _: m.SwinUNETR(1, 2, depths=(2, 1, 1, 1), feature_size=12),
        (1, 1, 32, 32, 64),
    ),
    "dints": (lambda m, _: dints(m), CUBE),
    "dynunet_2d": (
        lambda m, _: m.DynUNet(2, 1, 3, [3] * 3, [1, 2, 2], [2] * 2, [8, 16, 24]),
        (2, 1, 32, 48),
    ),
    "r3d_18": (lambda _, v: v.r3d_18(), CLIP),
    "mc3_18": (lambda _, v: v.mc3_18(), CLIP),
    "r2plus1d_18": (lambda _, v: v.r2plus1d_18(), CLIP),
    "mvit": (lambda _, v: mvit(v), CLIP),
    "swin3d": (lambda _, v: v.SwinTransformer3d([2, 4, 4], 16, [2, 1], [1, 2], [2, 3, 3]), CLIP),
    "s3d": (lambda _, v: v.s3d(), (1, 3, 16, 224, 224)),
}
# PyTorch itself fails to write the first that is left out. The second has loops over sequences,
# which OpenVINO refuses too.
EXPORTS = [
    (name, exporter)
    for exporter in ("torchscript", "dynamo")
    for name in NETWORKS
    if (name, exporter) not in (("resnet_shortcut_a", "dynamo"), ("mvit", "torchscript"))
]
# With open sizes, dynamo writes shape arithmetic and sizes that are expressions.
DYNAMIC = "unet segresnet basic_unet vnet highresnet densenet localnet mednext mc3_18"
EXPORTS += [(name, "dynamo_dynamic") for name in DYNAMIC.split()]
EXPORTS += [(name, "torchscript_fixed") for name in ("unetr", "swin_unetr")]

# All of them take many minutes to export. These cover the same operators in under one.
QUICK = {
    "torchscript": """dynunet unet segresnet basic_unet attention_unet highresnet densenet resnet
        mednext classifier localnet unetr swin_unetr dints dynunet_2d mc3_18""",
    "dynamo": "segresnet unetr dints",
    "dynamo_dynamic": "unet",
}
EVERY_EXPORT = os.environ.get("CUBOID_EVERY_EXPORT") == "1"
if not EVERY_EXPORT:
    EXPORTS = [(name, exporter) for exporter, names in QUICK.items() for name in names.split()]


def import_torch():
    import torch

    # MONAI decorates two classes with this, which recent versions of PyTorch lack.
    vars(torch.jit).setdefault("interface", lambda cls: cls)
    return torch


def run_script(path, *arguments):
    """Runs a script that imports MONAI."""
    import_torch()
    with mock.patch.object(sys, "argv", [str(each) for each in (path, *arguments)]):
        runpy.run_path(str(path), run_name="__main__")


def export(name, exporter, folder):
    """Writes FOLDER/NAME_EXPORTER.onnx unless it is there, and returns its path."""
    path = folder / f"{name}_{exporter}.onnx"
    if path.exists():
        return path

    torch = import_torch()
    from monai.networks import nets
    from torchvision.models import video

    construct, shape = NETWORKS[name]
    torch.manual_seed(0)
    network = construct(nets, video).eval()
    with torch.no_grad():  # Ones and zeros would hide a wrong fusion.
        for key, tensor in network.state_dict().items():
            if tensor.ndim == 1:
                noise = 0.1 * torch.randn_like(tensor)
                tensor += noise.abs() if key.endswith("running_var") else noise
    spatial = range(2, len(shape))
    options = {
        "torchscript": {
            "dynamo": False,
            "dynamic_axes": {"input": {0: "n", **{axis: f"s{axis}" for axis in spatial}}},
        },
        "torchscript_fixed": {"dynamo": False},
        "dynamo": {},
        "dynamo_dynamic": {"dynamic_shapes": [dict.fromkeys(spatial, torch.export.Dim.AUTO)]},
    }[exporter]
    example = (torch.zeros(shape),)
    torch.onnx.export(network, example, path, input_names=["input"], verbose=False, **options)
    return path
