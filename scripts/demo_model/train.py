"""Trains the demo's U-Net on generated phantoms and writes phantom_unet.onnx beside this file.

Usage: train.py     (needs torch and onnx)
"""

from pathlib import Path

import numpy as np
import torch
from phantom import CLASSES, describe, dice, phantom
from torch import nn

STEPS = 500
BATCH = 4
CROP = 24
TRAINING_SEEDS = range(1, 13)  # The demo's phantom has seed 0.


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU())


class UNet(nn.Module):
    """Three levels, so each side of the input must be a multiple of 4."""

    def __init__(self) -> None:
        super().__init__()
        self.top = block(1, 8)
        self.middle = nn.Sequential(block(8, 16, stride=2), block(16, 16))
        self.bottom = nn.Sequential(
            block(16, 24, stride=2), block(24, 24), nn.ConvTranspose3d(24, 16, 2, 2)
        )
        self.up = nn.Sequential(block(32, 16), nn.ConvTranspose3d(16, 8, 2, 2))
        self.head = nn.Sequential(block(16, 8), nn.Conv3d(8, len(CLASSES), 1))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        top = self.top(image)
        middle = self.middle(top)
        up = self.up(torch.cat([middle, self.bottom(middle)], 1))
        scores: torch.Tensor = self.head(torch.cat([top, up], 1))
        return scores


def train(network: UNet) -> None:
    random = np.random.default_rng(0)
    volumes = [np.stack(phantom(64, seed)) for seed in TRAINING_SEEDS]
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS)
    for _ in range(STEPS):
        crops = []
        for index in random.integers(len(volumes), size=BATCH):
            d, h, w = random.integers(64 - CROP + 1, size=3)
            crops.append(volumes[index][:, d : d + CROP, h : h + CROP, w : w + CROP])
        batch = torch.from_numpy(np.stack(crops))
        loss = nn.functional.cross_entropy(network(batch[:, :1]), batch[:, 1].long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    torch.manual_seed(0)
    network = UNet()
    train(network)
    network.eval()

    image, labels = phantom(96, seed=0)
    example = torch.from_numpy(image)[None, None]
    with torch.no_grad():
        print(describe(dice(network(example).argmax(1)[0].numpy(), labels)))
    axes = {0: "n", 2: "d", 3: "h", 4: "w"}
    torch.onnx.export(
        network,
        (example,),
        Path(__file__).with_name("phantom_unet.onnx"),
        dynamo=False,
        opset_version=17,
        input_names=["image"],
        output_names=["scores"],
        dynamic_axes={"image": axes, "scores": axes},
    )


if __name__ == "__main__":
    main()
