"""One benchmarked model: ours, and PyTorch's in each of its forms."""

import contextlib
import gc
import importlib
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fused_conv_bn
from benchmarks.layer import NCHW, NHWC
from benchmarks.timing import Step


class Workload(NamedTuple):
    model: str
    training: bool
    batch: int
    size: int
    autocast: bool = True  # bfloat16 and channels_last, or else PyTorch's defaults.


def create(name: str) -> nn.Module:
    """With random weights. Nothing is downloaded."""
    try:
        if not name.startswith("timm/"):
            zoo = importlib.import_module("torchvision.models")
            if name in zoo.list_models(zoo.detection):
                raise SystemExit(f"--model {name}: a detector needs targets, and is not supported")
            if name in zoo.list_models():
                has_backbone = name in zoo.list_models(zoo.segmentation)
                options = {"weights_backbone": None} if has_backbone else {}
                return cast(nn.Module, zoo.get_model(name, **options))
        timm = importlib.import_module("timm")
    except ImportError as error:
        raise SystemExit(f"--model {name} needs torchvision and timm: {error}") from error
    if not timm.is_model(name.removeprefix("timm/")):
        raise SystemExit(f"--model {name}: neither torchvision nor timm has such a model")
    return cast(nn.Module, timm.create_model(name.removeprefix("timm/")))


class Instance:
    """A model and a batch of random images on the GPU."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        layout = NHWC if workload.autocast else NCHW
        self.model = create(workload.model).to("cuda", memory_format=layout)  # type: ignore[call-overload]
        self.model.train(workload.training)
        input = torch.randn(workload.batch, 3, workload.size, workload.size, device="cuda")
        self.input = input.contiguous(memory_format=layout)

    def step(self, form: str) -> Step:
        """``form`` is "ours", "eager" or "compile". Training has no optimizer."""
        model, training, autocast = self.model, self.workload.training, self.workload.autocast
        parameters = list(model.parameters())
        if form == "ours":
            fused_conv_bn.fuse(model)
        elif form == "compile":
            model = torch.compile(model, dynamic=False)

        def step() -> None:
            if training:
                for parameter in parameters:
                    parameter.grad = None
            with torch.set_grad_enabled(training):
                with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                    outputs = tree_leaves(model(self.input))
            if training:
                torch.stack([output.float().square().mean() for output in outputs]).sum().backward()

        return step


@contextlib.contextmanager
def alone(workload: Workload) -> Iterator[None]:
    """Frees the models of earlier measurements, and has torch.compile freeze in inference."""
    from torch._inductor import config

    torch.compiler.reset()
    gc.collect()
    with config.patch(freezing=not workload.training):
        yield
