"""The ways to run a layer. Each forces its route, so a fallback raises instead of passing."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import fused_conv_bn
from fused_conv_bn import _planning


@dataclass(frozen=True)
class Route:
    name: str  # "unstored" is `recomputed` in training and `folded` otherwise.
    device: str = "cuda"
    wgmma: bool = True

    @property
    def label(self):
        return "cpu" if self.device == "cpu" else self.name + ("" if self.wgmma else "-mma")

    @property
    def adds_residual(self):
        return self.name != "unstored"

    def name_for(self, training):
        if self.name == "unstored":
            return "recomputed" if training else "folded"
        return self.name

    @contextlib.contextmanager
    def forced(self, training):
        with mock.patch.object(_planning, "allow_wgmma", self.wgmma):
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
THIN_ROUTES = [UNSTORED, STORED, Route("unstored", wgmma=False), Route("stored", wgmma=False)]
KERNEL_ROUTES = [LIBRARY, *THIN_ROUTES]
ALL_ROUTES = [CPU, Route("reference"), *KERNEL_ROUTES]
