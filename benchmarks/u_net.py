"""The U-Net of Ronneberger, Fischer and Brox, in its common form with padding and BatchNorm."""

import itertools

import torch
from torch import Tensor, nn


def _two_layers(in_channels: int, channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in (in_channels, channels):
        layers.append(nn.Conv2d(width, channels, 3, padding=1, bias=False))
        layers += nn.BatchNorm2d(channels), nn.ReLU(inplace=True)
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(
        self, widths: tuple[int, ...] = (64, 128, 256, 512, 1024), classes: int = 2
    ) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.first, self.pool = _two_layers(3, widths[0]), nn.MaxPool2d(2)
        self.down = nn.ModuleList(_two_layers(narrow, wide) for narrow, wide in pairs)
        self.grow = nn.ModuleList(
            nn.ConvTranspose2d(wide, narrow, 2, 2) for narrow, wide in pairs[::-1]
        )
        self.up = nn.ModuleList(_two_layers(2 * narrow, narrow) for narrow, _ in pairs[::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, input: Tensor) -> Tensor:
        x, skips = self.first(input), []
        for block in self.down:
            skips.append(x)
            x = block(self.pool(x))
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat((skips.pop(), grow(x)), 1))
        output: Tensor = self.head(x)
        return output
