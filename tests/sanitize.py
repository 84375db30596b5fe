"""Runs every kernel on small, awkward shapes. It is the program to give compute-sanitizer."""

import itertools

import torch
from torch import nn

from tests.layers import DTYPES, Layer, fused, leaves
from tests.routes import LIBRARY, THIN_ROUTES

THIN = [
    dict(size=(2, 3, 21, 37), out_channels=40, kernel=(7, 7), stride=2, padding=3),
    dict(size=(2, 16, 9, 12), out_channels=70, padding=1, momentum=None),
    dict(size=(1, 9, 4, 4200), out_channels=5, kernel=(2, 3), stride=(1, 2), training=False),
    dict(size=(300, 1, 30, 6), out_channels=16, scale="per_sample"),
]
PASSES = [
    dict(size=(3, 37, 5, 7), residual="before", activation=nn.ReLU(), scale="per_sample"),
    dict(size=(3, 5, 47, 49), residual="before", activation=nn.SiLU()),
    dict(size=(40, 24, 32, 32), residual="before", activation=nn.ReLU6()),
    dict(size=(2, 520, 3, 4), residual="after", activation=nn.GELU(), training=False),
]


def run(layer, route, poison=False):
    arguments = layer.arguments("cuda")
    if poison:
        arguments["input"].data[0, 0, 1, 1] = float("inf")
    with route.forced(layer.training):
        output = fused(arguments)
    torch.autograd.grad(output, list(leaves(arguments).values()), torch.randn_like(output))


def main():
    for dtype, layout in itertools.product(DTYPES, ["nchw", "nhwc"]):
        for options in PASSES:
            run(Layer(out_channels=None, dtype=dtype, layout=layout, **options), LIBRARY)
        # cuDNN has no part in these gradients.
        common = dict(dtype=dtype, layout=layout, requires_grad=("bn_weight",))
        for route in THIN_ROUTES:
            for options in THIN:
                run(Layer(**options, **common), route)
            run(Layer(**common), route, poison=True)
    torch.cuda.synchronize()
    print("every kernel ran")


if __name__ == "__main__":
    main()
