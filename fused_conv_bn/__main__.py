"""``python -m fused_conv_bn``: compares one layer, or a whole model, with PyTorch."""

import argparse
import copy
import dataclasses
import json
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

import fused_conv_bn
from fused_conv_bn import _C, _zoo


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m fused_conv_bn",
        description="Runs Conv2d -> BatchNorm2d -> x 2, or with --model a whole model, "
        "beside eager PyTorch.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--input", type=int, nargs=4, default=[128, 8, 128, 128], metavar=tuple("NCHW"), help="size"
    )
    add("--channels", type=int, default=64, help="of the output")
    add("--kernel", type=int, default=3, help="its height and width")
    add("--stride", type=int, default=1, help="of the convolution")
    add("--padding", type=int, default=0, help="of the convolution")
    add(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        default="float32",
        help="of the layer's input; for a model, 16 bits mean autocast",
    )
    add("--channels-last", action="store_true", help="instead of NCHW")
    add = parser.add_argument_group("a whole model, with random weights").add_argument
    add("--model", metavar="NAME", help=_zoo.NAMES)
    add("--batch", type=_zoo.positive, default=32, help="images in a step")
    add("--resolution", type=_zoo.positive, default=224, help="their height and width")
    add("--eval", action="store_true", help="inference, instead of forward and backward")
    add("--compile", action="store_true", help="also time torch.compile, which takes minutes")
    add("--json", action="store_true", help="print the result's fields as JSON")
    return parser


def _compare_model(options: argparse.Namespace, device: str) -> None:
    torch.manual_seed(0)
    model, sample = _zoo.create(options.model, options.resolution)
    input = torch.randn(options.batch, *sample, device=device)
    model.to(device).train(not options.eval)
    if options.channels_last:
        layout = torch.channels_last if input.dim() == 4 else torch.channels_last_3d
        model.to(memory_format=layout)  # type: ignore[call-overload]
        input = input.contiguous(memory_format=layout)
    autocast = None if options.dtype == "float32" else getattr(torch, options.dtype)
    with torch.autocast(device, autocast, enabled=autocast is not None):
        with torch.set_grad_enabled(not options.eval):
            result = fused_conv_bn.compare(model, (input,), compile=options.compile)
    if options.json:  # Which has no infinity.
        fields = json.loads(json.dumps(dataclasses.asdict(result)), parse_constant=lambda _: None)
        print(json.dumps(fields, indent=2))
    else:
        print(f"\n{result}")


def _milliseconds(function: Callable[[], Tensor], on_gpu: bool) -> float:
    calls, times = (20 if on_gpu else 1), []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls):
            output = function()
        output[0, 0, 0, 0].item()  # Waits for the device.
        times.append((time.perf_counter() - start) * 1000 / calls)
    return statistics.median(times)


def _compare_in_mode(layer: fused_conv_bn.ConvBatchNorm2d, input: Tensor) -> None:
    twin = copy.deepcopy(layer)
    conv, bn = layer.conv, layer.bn

    def eager() -> Tensor:
        output: Tensor = twin.bn(twin.conv(input)) * 2
        return output

    vectors = (conv.bias, bn.weight, bn.bias, bn.running_mean, bn.running_var)
    plan = fused_conv_bn.explain(
        input,
        conv.weight,
        *vectors,
        training=layer.training,
        stride=conv.stride,
        padding=conv.padding,
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        error = (layer(input) - eager()).abs().max().item()
    ours, theirs = (_milliseconds(f, input.is_cuda) for f in (lambda: layer(input), eager))
    print(f"\n{'training' if layer.training else 'inference'}")
    print(f"  route  {plan.route} ({plan.reason})")
    print(f"  error  {error:.1e} (largest difference from PyTorch with TF32 off)")
    print(f"  time   {ours:.3f} ms; eager PyTorch {theirs:.3f} ms")


def _describe_machine(device: str) -> None:
    print(f"build   fused_conv_bn {fused_conv_bn.__version__}, {_C.describe_build()}")
    print(f"torch   {torch.__version__}")
    if device == "cuda":
        print(f"device  {torch.cuda.get_device_name()}")
    else:
        print("device  CPU. No GPU was found, so this runs plain PyTorch and is no faster than it.")
        if torch.version.cuda is None:
            print("        This torch has no CUDA. To use a GPU, install a CUDA build of torch.")
        else:
            print(f"        This torch needs a GPU with a driver for CUDA {torch.version.cuda}.")


def _compare_layer(options: argparse.Namespace, device: str) -> None:
    size = "x".join(map(str, options.input))
    print(f"layer   {size} -> {options.channels}, kernel {options.kernel}, {options.dtype}")

    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    layer = fused_conv_bn.ConvBatchNorm2d(
        options.input[1], options.channels, options.kernel, 2.0,
        stride=options.stride, padding=options.padding, device=device,
    )  # fmt: skip
    layer.conv.to(getattr(torch, options.dtype))
    input = torch.rand(options.input, device=device, dtype=layer.conv.weight.dtype)
    if input.numel() == 0:
        raise ValueError("--input must have no size of 0")
    with torch.no_grad():
        for training in (True, False):
            _compare_in_mode(layer.train(training), input.contiguous(memory_format=layout))


def _main() -> None:
    parser = _parser()
    options = parser.parse_args()
    for name in ("batch", "resolution", "eval", "compile", "json"):
        if options.model is None and getattr(options, name) != parser.get_default(name):
            parser.error(f"--{name} needs --model")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if not options.json:
        _describe_machine(device)
    torch.backends.cudnn.benchmark = True
    try:
        (_compare_layer if options.model is None else _compare_model)(options, device)
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    _main()
