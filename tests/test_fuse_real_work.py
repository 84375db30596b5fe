"""fuse() on real images: training from scratch, and pretrained weights."""

import copy
import re
import statistics

import pytest
import torch

from fused_conv_bn import fuse
from tests.models import devices, fused_layers, package
from tests.torchrun import torchrun


def test_the_example_learns_under_torchrun():
    package("examples.train")
    options = ["--epochs=2", "--width=4", "--batch=40", "--report"]
    output = torchrun(2, "-m", "examples.train", *options)
    assert "9 of 9 BatchNorms are fused" in output
    # Plain PyTorch reaches 89%, give or take 1 with the roundings.
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 84


@pytest.mark.gpu
def test_fused_and_plain_training_reach_the_same_accuracy():
    example, device = package("examples.train"), torch.device("cuda")

    def accuracies(*flags):
        return [example.run(example.parse([*flags, f"--seed={s}"]), device) for s in range(5)]

    with fused_layers() as layers:
        fused = accuracies()
    plain = accuracies("--plain")
    print(f"fused {fused}, plain {plain}")
    # The seeds may agree by chance, so the spread counts as at least 5 of the 1,000 digits.
    spread = max(max(plain) - min(plain), 0.005)
    assert layers and min(fused) > 0.95
    assert abs(statistics.mean(fused) - statistics.mean(plain)) <= spread


@devices
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@torch.no_grad()
def test_pretrained_logits_are_as_close_to_float64_as_pytorchs(resnet50, device, autocast):
    photographs = package("examples.pretrained_stem").load_photographs()
    input = torch.nn.functional.interpolate(photographs, (160, 224), mode="area").to(device)
    plain = copy.deepcopy(resnet50).to(device, memory_format=torch.channels_last)
    exact = copy.deepcopy(plain).double()(input.double())
    fused = fuse(copy.deepcopy(plain))
    with torch.autocast(device, torch.bfloat16, enabled=autocast), fused_layers() as layers:
        ours, theirs = fused(input), plain(input)
    errors = [float((logits - exact).norm() / exact.norm()) for logits in (ours, theirs)]
    print(f"our error {errors[0]:.2e}, PyTorch's {errors[1]:.2e}")
    assert len(layers) == 53 and errors[0] <= 2 * errors[1]
    assert torch.equal(ours.argmax(1), exact.argmax(1))
