"""The models of torchvision, timm and transformers. Each test skips where its package is absent."""

import time

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fused_conv_bn import fuse, report
from tests import models
from tests.models import assert_same_step, conv, devices, fused_layers, norm, package, twins


def torchvision(name, **options):
    return package("torchvision").models.get_model(name, **options)


def timm(name):
    return package("timm").create_model(name, drop_path_rate=0.3)


def faster_rcnn():
    detection = package("torchvision").models.detection
    # Its BatchNorms are frozen, as in the pretrained detector.
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    return detection.FasterRCNN(backbone, 3, min_size=64, max_size=64, rpn_post_nms_top_n_test=4)


def transformers_resnet(frozen=False):
    library = package("transformers")
    config = library.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2])
    model = library.ResNetForImageClassification(config)
    if frozen:
        package("transformers.models.detr.modeling_detr").replace_batch_norm(model)
    return model


def transformers_mobilenet():
    library = package("transformers")
    config = library.MobileNetV2Config(depth_multiplier=0.35, initializer_range=0.1)
    return library.MobileNetV2Model(config)


TORCHVISION = "resnet50 resnext50_32x4d regnet_y_1_6gf mobilenet_v2 mobilenet_v3_large"
TORCHVISION += " efficientnet_b0 densenet121 shufflenet_v2_x1_0"
ZOO = {
    **{name: lambda name=name: torchvision(name) for name in TORCHVISION.split()},
    "deeplabv3": lambda: torchvision("deeplabv3_resnet50", weights_backbone=None, aux_loss=True),
    "faster_rcnn": faster_rcnn,
    "timm resnet50": lambda: timm("resnet50"),
    "timm efficientnet_b0": lambda: timm("efficientnet_b0"),
    "timm tf_efficientnet_b0": lambda: timm("tf_efficientnet_b0"),
    "timm hrnet": lambda: package("timm").create_model("hrnet_w18_small"),
    "timm rexnet": lambda: timm("rexnet_100"),
    "timm res2net": lambda: timm("res2net50_26w_4s"),
    "transformers resnet": transformers_resnet,
    "transformers mobilenet": transformers_mobilenet,
    "transformers frozen resnet": lambda: transformers_resnet(frozen=True),
}


def count_pairs(model, input):
    """How many BatchNorms take a convolution's output, as hooks see it."""
    outputs, pairs, handles = [], [], []
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            handles.append(module.register_forward_hook(lambda *call: outputs.append(call[2])))
        elif hasattr(module, "running_var"):
            handles.append(
                module.register_forward_pre_hook(
                    lambda _, args: pairs.append(any(args[0] is y for y in outputs))
                )
            )
    model(input)
    for handle in handles:
        handle.remove()
    return sum(pairs)


@devices
@pytest.mark.parametrize("name", ZOO)
@torch.no_grad()
def test_99_percent_of_pairs_are_fused_and_results_stay(device, name):
    fused, plain = twins(ZOO[name]().eval(), device)
    input = torch.rand(4, 3, 64, 64, device=device)
    pairs = count_pairs(plain, input)
    assert sum(row.fused.startswith("conv") for row in report(fused).rows) >= 0.99 * pairs > 0
    if name == "faster_rcnn":  # Its choice of boxes turns a rounding into another result.
        with fused_layers() as layers:
            fused(input)
        assert sum(layer.startswith("conv norm") for layer in layers) == pairs
        fused, plain = fused.backbone, plain.backbone
    for training in (False, True):
        outputs = []
        with fused_layers() as layers:
            for model in (fused, plain):
                torch.manual_seed(1)
                outputs.append(tree_leaves(model.train(training)(input)))
        assert sum(layer.startswith("conv norm") for layer in layers) >= 0.99 * pairs
        for ours, theirs in zip(*outputs, strict=True):
            assert (ours - theirs).norm() <= 2e-3 * theirs.norm()


def test_the_coverage_command_counts_what_runs(capsys):
    coverage = package("benchmarks.coverage")
    hooked = nn.Sequential(conv(), norm(), conv(), norm(), norm())
    hooked[0].register_forward_hook(lambda *_: None)
    assert coverage.count(hooked.eval(), models.images()) == (1, 2)
    package("transformers")
    coverage.main(["--model", "transformers/mobilenet_v1"])
    assert capsys.readouterr().out.endswith("1 models: 27 of 27, or 100.0%\n")


def test_resnet50_is_fused_in_under_two_seconds():
    model, start = torchvision("resnet50"), time.process_time()
    fuse(model)
    assert time.process_time() - start < 2


DEPTHS = {
    "lookalike": lambda p: package("tests.lookalikes").DropPath(p),
    "row": lambda p: package("torchvision.ops").StochasticDepth(p, "row"),
    "batch": lambda p: package("torchvision.ops").StochasticDepth(p, "batch"),
    "timm": lambda p: package("timm.layers").DropPath(p),
    "timm, unscaled": lambda p: package("timm.layers").DropPath(p, scale_by_keep=False),
}


@devices
@pytest.mark.parametrize("p", [0.0, 0.4, 1.0])
@pytest.mark.parametrize("kind", DEPTHS)
def test_stochastic_depth_draws_the_same_numbers(device, kind, p):
    def forward(self, x):
        return self.act(self.drop(self.bn(self.conv(x)) * self.gain) + x)

    fused, plain = twins(models.block(forward, drop=DEPTHS[kind](p), gain=1), device)
    input, layer = models.images(device, 16), f"conv norm {'mask ' * (p > 0)}add relu"
    assert assert_same_step(fused, plain, input) == [layer]
    with torch.autocast(device, torch.bfloat16):
        assert assert_same_step(fused, plain, input.bfloat16(), tolerance=0.1) == [layer]
    fused, plain = twins(models.block(forward, drop=DEPTHS[kind](p), gain=0.5), device)
    assert len(assert_same_step(fused, plain, input)) == 1
    assert assert_same_step(fused.eval(), plain.eval(), input) == ["conv norm scale add relu"]


@devices
@pytest.mark.parametrize("size", [(6, 6), (7, 6), (7, 7)], ids=str)
@pytest.mark.parametrize("settings", [(3, 2, 1), (4, 1, 1), (5, 2, 2), (1, 2, 1)], ids=str)
@pytest.mark.parametrize("source", ["timm.layers", "tests.lookalikes"])
def test_timms_same_padding(device, source, size, settings):
    kernel, stride, dilation = settings
    same = package(source).Conv2dSame(8, 8, kernel, stride, dilation=dilation)
    input = torch.randn(4, 8, *size, device=device)
    assert assert_same_step(*twins(nn.Sequential(same, norm()), device), input) == ["conv norm"]


@devices
@pytest.mark.parametrize(
    ("source", "conversion"),
    [
        ("tests.lookalikes", None),
        ("timm.layers.norm_act", None),
        ("timm.layers.norm_act", "convert_sync_batchnorm"),
        ("timm.layers.norm_act", "freeze_batch_norm_2d"),
    ],
)
def test_timms_norm_with_its_activation(device, source, conversion):
    layers = package(source)
    model = nn.Sequential(conv(), norm(layers.BatchNormAct2d, act_layer=nn.SiLU))
    fused, plain = twins(model, device)
    if conversion:
        fused, plain = map(getattr(layers, conversion), (fused, plain))
    assert assert_same_step(fused, plain) == ["conv norm silu"]
    fused[1].drop = plain[1].drop = nn.Dropout(0.5)
    assert assert_same_step(fused, plain) == ["conv norm"]


@pytest.mark.parametrize("name", ["timm efficientnet_b0", "transformers resnet"])
@torch.no_grad()
def test_compile_sees_one_graph(name):
    torch.compiler.reset()
    (fused, plain), input = twins(ZOO[name]().eval()), torch.rand(2, 3, 32, 32)
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(input), plain(input))
