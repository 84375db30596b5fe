"""One benchmarked model: ours, and PyTorch's in each of its forms."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import fused_conv_bn
from benchmarks.timing import Step
from fused_conv_bn import _zoo as zoo

COMPILE_MODES = {"compile": "default", "reduce-overhead": "reduce-overhead"}
LEARNING_RATE = 1e-4  # Small enough that thousands of steps on one batch stay finite.


class Setting(NamedTuple):
    training: bool
    batch: int
    optimizer: bool = False  # SGD with momentum.
    autocast: torch.dtype | None = torch.bfloat16
    weights: torch.dtype = torch.float32  # And the input.
    channels_last: bool = True
    fixed_batch: bool = False  # Then --batch does not change it.


CASES = {
    "train": Setting(True, 256),
    "infer": Setting(False, 256),
    "train-small": Setting(True, 32, fixed_batch=True),
    "infer-small": Setting(False, 1, fixed_batch=True),
    "train-float32": Setting(True, 256, autocast=None, channels_last=False),
    "infer-float32": Setting(False, 256, autocast=None, channels_last=False),
    "sgd": Setting(True, 32, optimizer=True),
    "sgd-float16": Setting(True, 128, optimizer=True, autocast=torch.float16, channels_last=False),
    "sgd-float32": Setting(True, 128, optimizer=True, autocast=None, channels_last=False),
    "serve": Setting(False, 1, autocast=None, weights=torch.bfloat16),
}


class Workload(NamedTuple):
    model: str
    case: str
    batch: int
    size: int

    def __str__(self) -> str:
        return f"{self.model} {self.case} at batch {self.batch}"


class Instance:
    """A model and a batch of random images."""

    def __init__(self, workload: Workload, device: str = "cuda") -> None:
        self.setting = setting = CASES[workload.case]
        torch.manual_seed(0)
        model, sample = zoo.create(workload.model, workload.size)
        layout = torch.contiguous_format
        if setting.channels_last:
            layout = torch.channels_last if len(sample) == 3 else torch.channels_last_3d
        self.model = model.to(device, setting.weights, memory_format=layout)  # type: ignore[call-overload]
        self.model.train(setting.training)
        input = torch.randn(workload.batch, *sample, device=device, dtype=setting.weights)
        self.input = input.contiguous(memory_format=layout)

    def step(self, form: str) -> Step:
        """``form`` is "ours", "eager" or one of COMPILE_MODES. Only the model is compiled."""
        model, setting, device = self.model, self.setting, self.input.device.type
        parameters = list(model.parameters())
        optimizer = None
        if setting.optimizer:
            optimizer = torch.optim.SGD(parameters, LEARNING_RATE, momentum=0.9)
        if form == "ours":
            fused_conv_bn.fuse(model)
        elif form != "eager":
            model = torch.compile(model, mode=COMPILE_MODES[form], dynamic=False)

        def step() -> None:
            if setting.training:
                for parameter in parameters:
                    parameter.grad = None
            if form == "reduce-overhead":
                torch.compiler.cudagraph_mark_step_begin()
            with torch.set_grad_enabled(setting.training):
                with torch.autocast(device, setting.autocast, enabled=setting.autocast is not None):
                    outputs = tree_leaves(model(self.input))
            if setting.training:
                torch.stack([output.float().square().mean() for output in outputs]).sum().backward()
            if optimizer:
                optimizer.step()

        return step

    def is_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self.model.parameters())


def use_default_stream() -> None:
    """Where users run their models. A worker starts on the stream that layers are captured on."""
    torch.cuda.set_stream(torch.cuda.default_stream())
