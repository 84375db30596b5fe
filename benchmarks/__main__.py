"""The benchmarks' command line."""

import argparse
import json
import platform
from collections.abc import Callable
from pathlib import Path

import torch

import fused_conv_bn
from benchmarks import host, inference, models, networks, passes, routes, startup, thin
from benchmarks.table import Tables
from benchmarks.timing import copy_bandwidth, side_stream
from fused_conv_bn import _C

SUITES: dict[str, Callable[[argparse.Namespace], Tables]] = {
    "models": lambda a: models.run(
        a.model or models.DEFAULT_MODELS,
        a.case or list(models.CASES),
        a.batch,
        a.size,
        not a.no_compile,
        a.kernels,
    ),
    "batches": lambda a: models.run_batches(a.model or ["resnet50"], a.size),
    "startup": lambda a: startup.run(a.model or ["resnet50"], a.batch, a.size),
    "thin": lambda _: thin.run(),
    "networks": lambda a: networks.run(a.network, a.compile_every),
    "inference": lambda a: inference.run(a.network),
    "routes": lambda a: routes.run(a.network),
    "passes": lambda _: passes.run(),
    "host": lambda _: host.run(),
}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, but got {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Times us beside PyTorch.")
    parser.add_argument("suite", choices=list(SUITES), nargs="+")
    parser.add_argument("--json", type=Path, help="write the results here, for benchmarks.plots")

    group = parser.add_argument_group("models, batches and startup")
    group.add_argument(
        "--model", action="append", metavar="NAME",
        help="a torchvision name, or a timm name, which timm/NAME forces",
    )  # fmt: skip
    group.add_argument("--case", action="append", choices=list(models.CASES), help="(default: all)")
    group.add_argument("--batch", type=_positive, default=256, help="(default: 256)")
    group.add_argument("--size", type=_positive, default=224, help="in pixels (default: 224)")
    group.add_argument("--no-compile", action="store_true", help="skip torch.compile in models")
    group.add_argument("--kernels", action="store_true", help="list our step's kernels by time")

    group = parser.add_argument_group("networks, inference and routes")
    group.add_argument("--network", action="append", choices=list(networks.read_networks()))
    group.add_argument(
        "--compile-every", type=int, default=3, metavar="N",
        help="time torch.compile on every Nth layer of a network; 0 for none (default: 3)",
    )  # fmt: skip
    return parser


def describe_machine() -> dict[str, str]:
    return {
        "card": torch.cuda.get_device_name(),
        "copy bandwidth": f"{copy_bandwidth() / 1e6:.2f} TB/s",
        "fused_conv_bn": fused_conv_bn.__version__,
        "build": _C.describe_build(),
        "torch": torch.__version__,
        "cuDNN": str(torch.backends.cudnn.version()),
        "Python": platform.python_version(),
    }


def to_json(results: dict[str, object]) -> str:
    """With four significant digits, and a line for each row."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    return json.dumps(rounded).replace("[{", "[\n{").replace("}, ", "},\n") + "\n"


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need a CUDA GPU.\n")
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(side_stream())
    machine = describe_machine()
    print(*(f"{name}: {value}" for name, value in machine.items()), sep="\n")
    results: dict[str, object] = {"machine": machine}
    for suite in arguments.suite:
        results[suite] = SUITES[suite](arguments)
        if arguments.json:  # After each suite, so that an interruption loses little.
            arguments.json.write_text(to_json(results))


if __name__ == "__main__":
    main()
