"""The stem of a pretrained ResNet-50 on two photographs, beside PyTorch and float64.

Run it as ``python -m examples.pretrained_stem``. It downloads timm/resnet50.a1_in1k.
"""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from torch import Tensor

import fused_conv_bn


class Result(NamedTuple):
    mode: str
    route: str
    our_error: float
    pytorch_error: float
    running_var_error: float


def load_stem() -> fused_conv_bn.ConvBatchNorm2d:
    checkpoint = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    stem = fused_conv_bn.ConvBatchNorm2d(
        3, 64, 7, stride=2, padding=3, bias=False, activation="relu"
    )
    for child, prefix in ((stem.conv, "conv1."), (stem.bn, "bn1.")):
        child.load_state_dict({name: checkpoint[prefix + name] for name in child.state_dict()})
    return stem


def load_photographs() -> Tensor:
    """Normalised as for ImageNet, in channels_last."""
    pixels = torch.from_numpy(np.stack(load_sample_images().images)) / 255
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    return ((pixels - mean) / deviation).permute(0, 3, 1, 2)


@torch.no_grad()
def compare(stem: fused_conv_bn.ConvBatchNorm2d, images: Tensor) -> Iterator[Result]:
    """Errors are the largest differences from float64, over the largest value."""

    def error(value: Tensor, exact: Tensor) -> float:
        return float((value - exact).abs().max() / exact.abs().max())

    for training in (False, True):
        ours, theirs, exact = (copy.deepcopy(stem).train(training) for _ in range(3))
        conv, bn = ours.conv, ours.bn
        vectors = (None, bn.weight, bn.bias, bn.running_mean, bn.running_var)
        plan = fused_conv_bn.explain(
            images, conv.weight, *vectors, training=training, stride=2, padding=3
        )
        expected = exact.double().bn(exact.conv(images.double())).relu()
        yield Result(
            "training" if training else "inference",
            plan.route,
            error(ours(images), expected),
            error(theirs.bn(theirs.conv(images.contiguous()).contiguous()).relu(), expected),
            error(bn.get_buffer("running_var"), exact.bn.get_buffer("running_var")),
        )


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for result in compare(load_stem().to(device), load_photographs().to(device)):
        print(
            f"{result.mode}: route {result.route}, error {result.our_error:.1e} "
            f"(PyTorch's {result.pytorch_error:.1e}), "
            f"running variance's {result.running_var_error:.1e}"
        )
