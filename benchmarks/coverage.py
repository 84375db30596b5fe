"""Counts the BatchNorms that run fused with the convolution right before them. It needs no GPU."""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import fused_conv_bn
from fused_conv_bn import _zoo as zoo
from fused_conv_bn._runtime import dispatch

_TORCHVISION = """
    resnet18 wide_resnet50_2 resnext50_32x4d densenet121 googlenet inception_v3 mnasnet0_5
    mobilenet_v2 mobilenet_v3_small shufflenet_v2_x0_5 efficientnet_v2_s regnet_x_400mf vgg11_bn
    maxvit_t fcn_resnet50 lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large
"""
_TIMM = """
    resnet50d seresnet50 ecaresnet26t resnest14d res2net50_26w_4s skresnet18 resnetv2_50
    resnetblur50 tresnet_m dla34 dpn68 hrnet_w18_small ghostnet_100 ghostnetv2_100 rexnet_100
    repvgg_a0 repghostnet_050 mobileone_s0 cspdarknet53 cs3darknet_m gernet_s regnety_002
    regnetz_005 ese_vovnet19b_dw xception41 legacy_xception inception_v4 inception_resnet_v2
    selecsls42b mixnet_s tf_mixnet_s fbnetc_100 lcnet_050 mobilenetv4_conv_small
    mobilenetv4_hybrid_medium hardcorenas_a tf_efficientnetv2_b0 efficientnet_cc_b0_4e nasnetalarge
    mobilevit_xxs mobilevitv2_050 efficientvit_b0 efficientvit_m0 efficientformerv2_s0 fastvit_t8
    repvit_m0_9 levit_conv_128s tiny_vit_5m_224 hgnetv2_b0 coatnet_nano_rw_224 botnet26t_256
    halonet26t visformer_tiny legacy_seresnet18 gcresnet33ts nextvit_small starnet_s050
    fasternet_t0 shvit_s1 swiftformer_xs
"""
_TRANSFORMERS = """
    mobilenet_v1 mobilenet_v2 mobilevit mobilevitv2 regnet resnet efficientnet swiftformer levit
    textnet rt_detr
"""
MODELS = [
    *_TORCHVISION.split(),
    *(f"timm/{name}" for name in _TIMM.split()),
    *(f"transformers/{name}" for name in _TRANSFORMERS.split()),
]
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


class Count(NamedTuple):
    fused: int
    pairs: int


class _Convolutions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[int, Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **kwargs or {})
        if function in _CONVOLUTIONS:
            self.outputs[id(output)] = output
        return output


@torch.no_grad()
def count(model: nn.Module, input: Tensor) -> Count:
    """Over the calls of one forward. It fuses the model."""
    paired: list[Any] = []

    def note(norm: nn.Module, args: tuple[Any, ...]) -> None:
        if id(args[0]) in convolutions.outputs:
            paired.append(norm.running_var)

    norms = [module for module in model.modules() if hasattr(module, "running_var")]
    hooks = [norm.register_forward_pre_hook(note) for norm in norms]
    with _Convolutions() as convolutions:
        model(input)
    for hook in hooks:
        hook.remove()
    # A forced route makes the fused layers run on the CPU too.
    with fused_conv_bn.use_route("reference"):
        with mock.patch.object(dispatch, "run", wraps=dispatch.run) as run:
            fused_conv_bn.fuse(model)(input)
    calls = [call.args[0] for call in run.call_args_list]
    fused = {id(call.running_var) for call in calls if call.weight is not None}
    return Count(sum(id(variance) in fused for variance in paired), len(paired))


def count_by_name(name: str) -> Count:
    model: Any
    if name.startswith("transformers/"):
        library = importlib.import_module("transformers")
        config = library.AutoConfig.for_model(name.removeprefix("transformers/"))
        model, shape = library.AutoModel.from_config(config), (3, 224, 224)
    else:
        model, shape = zoo.create(name, 224)[0], (3, 224, 224)
        shape = getattr(model, "pretrained_cfg", {}).get("input_size", shape)
    return count(model.eval(), torch.rand(1, *shape))


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.coverage", description=__doc__)
    parser.add_argument(
        "--model", action="append", metavar="NAME", help=f"transformers/TYPE, or {zoo.NAMES}"
    )
    counts = []
    for name in parser.parse_args(words).model or MODELS:
        counts.append(count_by_name(name))
        print(f"{name}: {counts[-1].fused} of {counts[-1].pairs}", flush=True)
    fused, pairs = map(sum, zip(*counts, strict=True))
    print(f"\n{len(counts)} models: {fused} of {pairs}, or {fused / max(pairs, 1):.1%}")


if __name__ == "__main__":
    main(sys.argv[1:])
