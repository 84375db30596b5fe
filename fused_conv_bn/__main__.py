"""``python -m fused_conv_bn``: runs one layer beside PyTorch and shows route, error and times."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

import fused_conv_bn
from fused_conv_bn import _C


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m fused_conv_bn",
        description="Runs Conv2d -> BatchNorm2d -> x 2 beside eager PyTorch.",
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
        help="of the input",
    )
    add("--channels-last", action="store_true", help="instead of NCHW")
    return parser


def _milliseconds(function: Callable[[], Tensor], on_gpu: bool) -> float:
    calls, times = (20 if on_gpu else 1), []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls):
            output = function()
        output[0, 0, 0, 0].item()  # Waits for the device.
        times.append((time.perf_counter() - start) * 1000 / calls)
    return statistics.median(times)


def _compare(layer: fused_conv_bn.ConvBatchNorm2d, input: Tensor) -> None:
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


def _main() -> None:
    parser = _parser()
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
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
    size = "x".join(map(str, options.input))
    print(f"layer   {size} -> {options.channels}, kernel {options.kernel}, {options.dtype}")

    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    try:
        layer = fused_conv_bn.ConvBatchNorm2d(
            options.input[1], options.channels, options.kernel, 2.0,
            stride=options.stride, padding=options.padding, device=device,
        )  # fmt: skip
        layer.conv.to(getattr(torch, options.dtype))
        input = torch.rand(options.input, device=device, dtype=layer.conv.weight.dtype)
        if input.numel() == 0:
            parser.error("--input must have no size of 0")
        with torch.no_grad():
            for training in (True, False):
                _compare(layer.train(training), input.contiguous(memory_format=layout))
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    _main()
