"""Whole torchvision and timm models after fuse(), beside eager PyTorch and torch.compile."""

import argparse
import copy
import gc
import importlib
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch._inductor import config as inductor_config
from torch.utils._pytree import tree_leaves

import fused_conv_bn
from benchmarks.layer import NCHW, NHWC
from benchmarks.table import Row, show
from benchmarks.timing import Step, wall_time

DEFAULT_MODELS = ["resnet50", "mobilenet_v2", "resnet18", "efficientnet_b0"]
KERNEL_ROWS = 30


class Case(NamedTuple):
    training: bool
    batch: int | None  # None for --batch. Only those cases are compared with torch.compile.
    autocast: bool = True  # bfloat16 and channels_last, or else PyTorch's defaults.


CASES = {
    "train": Case(True, None),
    "infer": Case(False, None),
    "train-small": Case(True, 32),
    "infer-small": Case(False, 1),
    "train-float32": Case(True, None, autocast=False),
    "infer-float32": Case(False, None, autocast=False),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("models")
    group.add_argument(
        "--model", action="append", metavar="NAME",
        help="a torchvision name, or a timm name, which timm/NAME forces "
        f"(default: {', '.join(DEFAULT_MODELS)})",
    )  # fmt: skip
    group.add_argument("--case", action="append", choices=list(CASES), help="(default: all)")
    group.add_argument("--batch", type=_positive, default=256, help="(default: 256)")
    group.add_argument("--size", type=_positive, default=224, help="in pixels (default: 224)")
    group.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    group.add_argument("--kernels", action="store_true", help="list our step's kernels by time")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, but got {text!r}")
    return int(text)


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


def make_step(model: nn.Module, input: Tensor, case: Case) -> Step:
    """Training is forward and backward, with no optimizer."""
    parameters = list(model.parameters())

    def step() -> None:
        if case.training:
            for parameter in parameters:
                parameter.grad = None
        with torch.set_grad_enabled(case.training):
            with torch.autocast(input.device.type, torch.bfloat16, enabled=case.autocast):
                outputs = tree_leaves(model(input))
        if case.training:
            torch.stack([output.float().square().mean() for output in outputs]).sum().backward()

    return step


def _time_and_memory(step: Step, calls: int) -> tuple[float, float]:
    """Milliseconds and GiB. The first calls compile, and let cuDNN try its algorithms."""
    for _ in range(3):
        step()
    torch.cuda.reset_peak_memory_stats()
    return wall_time(step, calls, rounds=5) / 1000, torch.cuda.max_memory_allocated() / 2**30


def kernel_rows(step: Step) -> Iterator[Row]:
    """One step's kernels, summed by name. One that starts early counts from the last one's end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    times: dict[str, list[float]] = {}
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    previous_end = 0.0
    for event in sorted(events, key=lambda event: event.time_range.end):
        start, previous_end = max(event.time_range.start, previous_end), event.time_range.end
        times.setdefault(event.name.removeprefix("void "), []).append((previous_end - start) / 1000)
    ranked = sorted(times.items(), key=lambda item: -sum(item[1]))
    rest = [time for _, spans in ranked[KERNEL_ROWS:] for time in spans]
    total = [time for _, spans in ranked for time in spans]
    for name, spans in (*ranked[:KERNEL_ROWS], ("the rest", rest), ("all", total)):
        yield {"kernel": name[:120].ljust(120), "launches": len(spans), "time": float(sum(spans))}


def measure(
    name: str, plain: nn.Module, label: str, options: argparse.Namespace
) -> tuple[Row, list[Row]]:
    """The case's figures, and our kernels if asked for. One model is on the GPU at a time."""
    case = CASES[label]
    layout, batch = NHWC if case.autocast else NCHW, case.batch or options.batch
    input = torch.randn(batch, 3, options.size, options.size, device="cuda")
    input = input.contiguous(memory_format=layout)
    forms = ["ours", "eager"]
    if case.batch is None and case.autocast and not options.no_compile:
        forms.append("compile")
    times, peaks, kernels = {}, {}, []
    for form in forms:
        model = copy.deepcopy(plain).to("cuda", memory_format=layout)  # type: ignore[call-overload]
        model.train(case.training)
        if form == "ours":
            fused_conv_bn.fuse(model)
        elif form == "compile":
            model = torch.compile(model, dynamic=False)
        step = make_step(model, input, case)
        with inductor_config.patch(freezing=not case.training):
            times[form], peaks[form] = _time_and_memory(step, calls=20 if case.batch else 3)
        if form == "ours" and options.kernels:
            kernels = list(kernel_rows(step))
        del model, step
        torch.compiler.reset()
        gc.collect()
    compiled = times.get("compile")
    return {
        "model": f"{name}, {label}",
        "batch": batch,
        "ours": times["ours"],
        "eager": times["eager"],
        "compile": compiled,
        "over eager": times["eager"] / times["ours"],
        "over compile": compiled and compiled / times["ours"],
        "our GiB": peaks["ours"],
        "eager GiB": peaks["eager"],
        "memory ratio": peaks["ours"] / peaks["eager"],
    }, kernels


def run(options: argparse.Namespace) -> dict[str, list[Row]]:
    models = {name: create(name) for name in options.model or DEFAULT_MODELS}
    kernels: dict[str, list[Row]] = {}

    def rows() -> Iterator[Row]:
        for name, model in models.items():
            for label in options.case or CASES:
                row, kernels[f"{name}, {label}"] = measure(name, model, label, options)
                yield row

    results = {"models": show("Whole models; milliseconds, and peak memory", rows())}
    for title, table in kernels.items():
        if table:
            results[title] = show(f"Kernels of {title}; milliseconds", table)
    return results
