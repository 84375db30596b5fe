"""The layers of common networks in inference, beside cuDNN's bare and fused convolutions."""

from collections import Counter
from collections.abc import Iterator

import torch

from benchmarks.layer import NHWC, Instance, Layer
from benchmarks.networks import distinct_layers, groups_of, read_networks, total
from benchmarks.table import Row, Tables, measure_each, show
from benchmarks.timing import Step, gpu_time


def _cudnn_fusion(instance: Instance) -> Step | None:
    """On weights into which BatchNorm was folded beforehand. It has ReLU and nothing else."""
    layer, conv = instance.layer, instance.module.conv
    if layer.activation != "relu":
        return None
    folded = torch.nn.utils.fuse_conv_bn_eval(conv, instance.module.bn)
    weight = folded.weight.contiguous(memory_format=NHWC)
    options = folded.bias, conv.stride, conv.padding, conv.dilation, conv.groups
    input, *residual = instance.inputs
    if residual:
        return lambda: torch.cudnn_convolution_add_relu(input, weight, residual[0], 1, *options)  # type: ignore[arg-type]
    return lambda: torch.cudnn_convolution_relu(input, weight, *options)  # type: ignore[arg-type]


@torch.no_grad()
def measure(layer: Layer) -> Row:
    instance = Instance(layer, torch.bfloat16, NHWC, training=False)
    fusion = _cudnn_fusion(instance)
    return {
        "layer": str(layer),
        "route": instance.route(),
        "bare cuDNN": gpu_time(lambda: instance.module.conv(instance.inputs[0])),
        "ours": gpu_time(instance.ours()),
        "fused cuDNN": gpu_time(fusion) if fusion else None,
        "floor": instance.floor(),
    }


def summarize(networks: dict[str, Counter[Layer]], rows: list[Row]) -> Iterator[Row]:
    """Our time over each of the others. Fused cuDNN is compared on the layers that it has."""
    for name, own in groups_of(networks, rows):
        fused = [(count, row) for count, row in own if row["fused cuDNN"]]
        yield {
            "layers": name,
            "ours": total("ours", own),
            "of floor": total("ours", own) / total("floor", own),
            "of bare cuDNN": total("ours", own) / total("bare cuDNN", own),
            "of fused cuDNN": total("ours", fused) / total("fused cuDNN", fused) if fused else None,
        }


def run(names: list[str] | None) -> Tables:
    networks = read_networks(names)
    cases = [(layer,) for layer in distinct_layers(networks)]
    rows = measure_each("Layers, bfloat16 channels_last, inference; microseconds", measure, cases)
    sums = show("Networks, inference; milliseconds", summarize(networks, rows))
    return {"layers": rows, "summed": sums}
