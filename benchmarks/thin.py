"""The thin-input kernels: the reference layer, its neighbours, and ResNet's stem."""

import copy

import torch

from benchmarks.layer import COMPILE_MODES, NCHW, NHWC, Instance, Layer
from benchmarks.table import Row, Tables, measure_each
from benchmarks.timing import copy_bandwidth, gpu_time, wall_time


def _layer(size: tuple[int, int, int, int], channels: int, kernel: int, **options: int) -> Layer:
    return Layer(size, channels, kernel, bias=True, scale=2.0, **options)  # type: ignore[arg-type]


SMALL = _layer((128, 3, 32, 32), 16, 3)
LAYERS = [
    _layer((128, 8, 128, 128), 64, 3),  # KernelBench level 2, problem 73.
    SMALL,
    _layer((127, 7, 131, 125), 61, 3, padding=1),
    _layer((128, 8, 128, 128), 64, 5),
    _layer((128, 3, 224, 224), 64, 7, stride=2, padding=3),
    _layer((128, 1, 128, 128), 64, 3),
    _layer((128, 3, 128, 128), 64, 3),
    _layer((128, 16, 128, 128), 64, 3),
]
STEM = Layer((256, 3, 224, 224), 64, 7, stride=2, padding=3, activation="relu")


def _error(instance: Instance) -> float:
    """The largest difference from eager PyTorch with TF32 off."""
    twin = copy.deepcopy(instance)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        difference = twin.peer("eager")() - twin.ours()()  # type: ignore[operator]
    return float(difference.abs().max())


@torch.no_grad()
def measure(layer: Layer, training: bool) -> Row:
    """Ours in NCHW, beside the fastest of PyTorch's forms and layouts."""
    timer = wall_time if layer == SMALL else gpu_time
    ours = Instance(layer, torch.float32, NCHW, training)
    error = _error(ours)
    peers: dict[str, float] = {}
    our_times = []
    for form in ("eager", *COMPILE_MODES):
        instances = ours, Instance(layer, torch.float32, NHWC, training)
        peers[form] = min(timer(instance.peer(form)) for instance in instances)
        our_times.append(timer(ours.ours()))  # Beside each peer, since a host's speed drifts.
    time = sorted(our_times)[1]
    floor = ours.inputs[0].nbytes / copy_bandwidth() + gpu_time(lambda: ours.grad_output.fill_(1.5))
    return {
        "layer": f"{layer}{' (wall)' * (layer == SMALL)}",
        "mode": "training" if training else "inference",
        "route": ours.route(),
        "ours": time,
        **peers,
        "speed-up": min(peers.values()) / time,
        "floor": floor,
        "over floor": time / floor,
        "error": error,
    }


@torch.no_grad()
def measure_stem() -> Row:
    instances = [Instance(STEM, torch.bfloat16, layout, training=False) for layout in (NHWC, NCHW)]
    time = gpu_time(instances[0].ours())
    bare = min(gpu_time(lambda i=i: i.module.conv(i.inputs[0])) for i in instances)  # type: ignore[misc]
    return {"layer": str(STEM), "ours": time, "cuDNN's convolution": bare, "speed-up": bare / time}


def run() -> Tables:
    cases = [(layer, training) for layer in LAYERS for training in (True, False)]
    return {
        "float32": measure_each("Thin inputs, float32, forward; microseconds", measure, cases),
        "stem": measure_each("ResNet's stem, bfloat16 inference; microseconds", measure_stem, [()]),
    }
