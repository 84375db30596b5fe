"""The ways to run a layer. Each forces its route, so a fallback raises instead of passing."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import fused_conv_bn
from fused_conv_bn._runtime import gate


@dataclass(frozen=True)
class Route:
    name: str  # "unstored" is `recomputed` in training and `folded` otherwise.
    device: str = "cuda"
    wgmma: bool = True
    family: str = "thin"  # The main loop, which follows from the layer's shape.

    @property
    def label(self):
        if self.device == "cpu":
            return "cpu"
        family = "" if self.family == "thin" else f"{self.family}-"
        return family + self.name + ("" if self.wgmma else "-mma")

    @property
    def adds_residual(self):
        if self.name in ("unstored", "correlated"):
            return False
        return self.name != "folded" or self.family == "dense"

    @property
    def marks(self):
        return [pytest.mark.gpu] * (self.device == "cuda")

    def name_for(self, training):
        if self.name == "unstored":
            return "recomputed" if training else "folded"
        return self.name

    @contextlib.contextmanager
    def forced(self, training):
        def plan(call, plan=gate.plan):
            _, program = planned = plan(call)
            assert program is None or program.binary.decisions[0].family in (self.family, "none")
            return planned

        wgmma = self.wgmma and gate.allow_wgmma
        with mock.patch.multiple(gate, allow_wgmma=wgmma, preferred_family=self.family, plan=plan):
            with fused_conv_bn.use_route(self.name_for(training)):
                yield

    def run(self, layer, *arguments):
        """Calls a ConvBatchNorm2d."""
        with self.forced(layer.bn.training or layer.bn.running_mean is None):
            return layer(*arguments)


CPU = Route("reference", "cpu")
LIBRARY = Route("library")
STORED = Route("stored")
UNSTORED = Route("unstored")
CORRELATED = Route("correlated")  # For float32 in training, with no gradients.
THIN_ROUTES = [UNSTORED, STORED, Route("unstored", wgmma=False), Route("stored", wgmma=False)]
KERNEL_ROUTES = [LIBRARY, *THIN_ROUTES]
ALL_ROUTES = [CPU, Route("reference"), *KERNEL_ROUTES]

# These serve channels_last layers only, in 16 bits or, if dense, TF32.
# `folded` is for inference without gradients.
DENSE_FOLDED = Route("folded", family="dense")
DENSE_STORED = Route("stored", family="dense")
GRAM = Route("gram", family="dense")
DEPTHWISE_FOLDED = Route("folded", family="depthwise")
DEPTHWISE_STORED = Route("stored", family="depthwise")
WIDE_ROUTES = [DENSE_FOLDED, DENSE_STORED, GRAM, DEPTHWISE_FOLDED, DEPTHWISE_STORED]
RESIDENT = Route("folded", family="resident")  # For 1x1 layers in 16 bits.
GROUPED_FOLDED = Route("folded", family="grouped")
GROUPED_STORED = Route("stored", family="grouped")
GROUPED_ROUTES = [GROUPED_FOLDED, GROUPED_STORED]


def dense_loops(*dtypes, on_mma_sync=True):
    """Runs a test on each main loop of the dense family, with each `dtype` that it takes."""
    loops = [
        pytest.param((dtype, wgmma), id=f"{dtype}{'' if wgmma else '-mma'}", marks=marks)
        for dtype in dtypes or (torch.float32, torch.float16, torch.bfloat16)
        for wgmma, marks in ((True, pytest.mark.hopper), (False, ()))
        if wgmma or on_mma_sync
    ]
    return pytest.mark.parametrize("dtype", loops, indirect=True)


on_mma_sync = pytest.mark.parametrize(
    "dtype",
    [(torch.float32, False), (torch.float16, False)],
    ids=["tf32", "float16"],
    indirect=True,
)


def parametrize(*routes):
    """Gives a test each of the routes as `way`."""
    return pytest.mark.parametrize("way", parameters(routes))


def parameters(routes):
    return [pytest.param(route, id=route.label, marks=route.marks) for route in routes]
