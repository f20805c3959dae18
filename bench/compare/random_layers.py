"""Seeded random convolution layers, to find shapes on which the planner chooses badly."""

import math
import random

from .kernel_problems import Workload, output_size

_CHANNELS = [1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 30, 32, 48, 56, 64, 80, 96, 128, 160, 256]
_KERNELS = [[3, 3, 3]] * 6 + [[1, 1, 1], [1, 3, 3], [3, 1, 1], [5, 5, 5], [2, 2, 2], [3, 5, 5]]


def _draw(draw: random.Random) -> Workload:
    kernel = draw.choice(_KERNELS)
    inputs, outputs = draw.choice(_CHANNELS), draw.choice(_CHANNELS)
    variant = draw.choice(["plain"] * 5 + ["strided", "dilated", "depthwise", "grouped", "up"])
    groups = {"depthwise": inputs, "grouped": math.gcd(inputs, outputs, 4)}.get(variant, 1)
    stride = 2 if variant in ("strided", "up") else 1
    dilation = draw.choice([2, 3]) if variant == "dilated" else 1
    return {
        "group": "random",
        "op": "conv3d_transpose" if variant == "up" else "conv3d",
        "size": [draw.randint(5, 100) for _ in range(3)],
        "in_channels": inputs,
        "out_channels": inputs if variant == "depthwise" else outputs,
        "groups": groups,
        "kernel": kernel,
        "strides": [stride if k > 1 else 1 for k in kernel],
        "dilations": [dilation] * 3,
        "pads": [(k - 1) // 2 * dilation for k in kernel],
        "variant": variant,
    }


def random_layers(count: int, seed: int = 0) -> list[Workload]:
    """Layers that take a peer from about a millisecond to some tens of them."""
    draw = random.Random(seed)
    layers: list[Workload] = []
    while len(layers) < count:
        w = _draw(draw)
        inputs, outputs = w["in_channels"], w["out_channels"]
        voxels = math.prod(w["size"] if w["variant"] == "up" else output_size(w))
        products = voxels * math.prod(w["kernel"]) * inputs * outputs / w["groups"]
        elements = math.prod(w["size"]) * inputs + math.prod(output_size(w)) * outputs
        if 5e7 < products < 4e9 and elements < 3e7:
            kernel, size = ("x".join(map(str, w[key])) for key in ("kernel", "size"))
            layers.append({"name": f"{w['variant']}_{kernel}_{inputs}to{outputs}_{size}", **w})
    return layers
