"""The benchmarks' command line."""

import argparse
import json
from pathlib import Path

import torch

from benchmarks import host, inference, models, networks, passes, routes, thin
from benchmarks.timing import copy_bandwidth, side_stream


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Times us beside PyTorch.")
    suite_names = ["thin", "networks", "inference", "routes", "passes", "host", "models"]
    parser.add_argument("suite", choices=suite_names, nargs="+")
    parser.add_argument("--network", action="append", choices=list(networks.read_networks()))
    parser.add_argument(
        "--compile-every", type=int, default=3, metavar="N",
        help="time torch.compile on every Nth layer of a network; 0 for none (default: 3)",
    )  # fmt: skip
    parser.add_argument("--json", type=Path, help="write the results here too")
    models.add_arguments(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need a CUDA GPU.\n")

    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(side_stream())
    machine = (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"cuDNN {torch.backends.cudnn.version()}, copies at {copy_bandwidth() / 1e6:.2f} TB/s"
    )
    print(machine)
    suites = {
        "thin": thin.run,
        "networks": lambda: networks.run(arguments.network, arguments.compile_every),
        "inference": lambda: inference.run(arguments.network),
        "routes": lambda: routes.run(arguments.network),
        "passes": passes.run,
        "host": host.run,
        "models": lambda: models.run(arguments),
    }
    results = {suite: suites[suite]() for suite in arguments.suite}
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, **results}, indent=1))


if __name__ == "__main__":
    main()
