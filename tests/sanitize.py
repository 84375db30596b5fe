"""Runs every kernel on small, awkward shapes. It is the program to give compute-sanitizer."""

import argparse
import itertools

import torch
from torch import nn

from fused_conv_bn._activations import Activation
from fused_conv_bn.fusion._squeeze_excite import Recipe
from tests import between, edges, gpus, regions
from tests.layers import DTYPES, HALF_DTYPES, Layer, fused, half_layer, leaves
from tests.models import excite_alone, pool_alone
from tests.routes import (
    CORRELATED,
    DENSE_STORED,
    GROUPED_ROUTES,
    LIBRARY,
    RESIDENT,
    STORED,
    THIN_ROUTES,
    WIDE_ROUTES,
)
from tests.test_stems import POOLS, stem_of

THIN = [
    dict(size=(2, 3, 21, 37), out_channels=40, kernel=(7, 7), stride=2, padding=3),
    dict(size=(2, 16, 9, 12), out_channels=70, padding=1, momentum=None),
    dict(size=(1, 9, 4, 4200), out_channels=5, kernel=(2, 3), stride=(1, 2), training=False),
    dict(size=(70, 15, 13, 250), out_channels=72, stride=2),
    dict(size=(300, 1, 30, 6), out_channels=16, scale="per_sample"),
]
PASSES = [
    dict(size=(3, 37, 5, 7), residual="before", activation=nn.ReLU(), scale="per_sample"),
    dict(size=(3, 5, 47, 49), residual="before", activation=nn.SiLU()),
    dict(size=(40, 24, 32, 32), residual="before", activation=nn.ReLU6()),
    dict(size=(2, 520, 3, 4), residual="after", activation=nn.GELU(), training=False),
    dict(size=(5, 21, 19, 23), residual="before", slopes=21),
]
POINTWISE = dict(kernel=(1, 1), activation=nn.ReLU(), residual="before")
WIDE = {
    "dense": [
        dict(size=(3, 72, 9, 11), out_channels=136, stride=2, padding=1, residual="before"),
        dict(size=(1, 264, 7, 7), out_channels=72, padding=1),
        dict(size=(90, 24, 29, 27), out_channels=40, **POINTWISE),
        dict(size=(40, 40, 39, 31), out_channels=56, padding=1, residual="before"),
    ],
    "resident": [
        dict(size=(90, 40, 29, 27), out_channels=24, **POINTWISE),
        dict(size=(90, 24, 29, 27), out_channels=136, **POINTWISE),
        dict(size=(3, 200, 7, 9), out_channels=232, stride=2, padding=1, **POINTWISE),
    ],
    "gram": [
        dict(size=(40, 24, 29, 27), out_channels=136, **POINTWISE),
        dict(size=(3, 200, 7, 9), out_channels=72, stride=2, **POINTWISE),
        dict(size=(3, 264, 7, 9), out_channels=24, kernel=(1, 1), activation=nn.SiLU()),
    ],
    "grouped": [
        dict(size=(3, 72, 17, 30), out_channels=120, groups=3, stride=2, padding=1),
        dict(size=(9, 40, 7, 7), out_channels=40, groups=40, kernel=(7, 7), padding=3),
    ],
    "depthwise": [
        dict(size=(3, 40, 17, 30), out_channels=40, groups=40, kernel=(k, k), stride=s, padding=2)
        for k in (3, 5)
        for s in (1, 2)
    ],
}
STEMS = [THIN[0], dict(size=(3, 3, 20, 33), out_channels=72, activation=nn.SiLU())]


def run(layer, route, poison=False):
    arguments = layer.arguments("cuda")
    if poison:
        arguments["input"].data[0, 0, 1, 1] = float("inf")
    with route.forced(layer.training), torch.autocast("cuda", layer.dtype, layer.autocast):
        output = fused(arguments)
    if leaves(arguments):
        torch.autograd.grad(output, list(leaves(arguments).values()), torch.randn_like(output))


def run_16_bit_kernels(dtype, routes):
    for route in routes:
        kind = "gram" if route.name == "gram" else route.family
        for options in WIDE[kind]:
            by_cudnn = kind == "dense" and "kernel" not in options
            wanted = dict(requires_grad=("bn_weight",)) if by_cudnn else {}
            run(
                half_layer(route, dtype=dtype, **options, **wanted), route, poison=kind == "grouped"
            )
    for route, options in itertools.product(THIN_ROUTES[::2], STEMS):
        stem = half_layer(route, dtype=dtype, **options, requires_grad=("weight",), autocast=True)
        run(stem, route)


def run_between_layers(dtype):
    for size in ((3, 9, 10, 24), (1, 50, 60, 264)):
        image = torch.randn(size, device="cuda", dtype=dtype).movedim(-1, 1).requires_grad_()
        for pool in (nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, True), nn.AdaptiveAvgPool2d(1)):
            pool_alone(pool, image).sum().backward()
        widths = (size[-1], 8), (8, size[-1])
        convolutions = (nn.Conv2d(*pair, 1, device="cuda", dtype=dtype) for pair in widths)
        recipe = Recipe(Activation("silu"), hard_gate=False)
        excite_alone(recipe, nn.AdaptiveAvgPool2d(1), *convolutions, image).sum().backward()


def run_regions(with_dense):
    """The copies, the sums of gradients and the float32 depthwise kernel."""
    for setting in (regions.FLOAT32, *[regions.MIXED, regions.MIXED_NCHW] * with_dense):
        twins = regions.Twins(setting)
        regions.step(twins.fused, twins.input)
    for channels, options in ((6, dict(kernel=(2, 4), padding="same")), (24, dict(stride=2))):
        run(Layer((3, channels, 11, 9), channels, groups=channels, **options), LIBRARY)
    run(
        Layer(
            (2, 3, 4, 9, 11), kernel=(3, 3, 5), padding=1, layout="nhwc", requires_grad=("weight",)
        ),
        LIBRARY,
    )


def run_across_layers(with_dense):
    trained = (
        edges.CASES | edges.ORACLE_CASES | edges.POOL_CASES if with_dense else edges.PORTABLE_CASES
    )
    inferred = (
        edges.INFERENCE_CASES | edges.EXPANSION_CASES | edges.PROJECTION_CASES if with_dense else {}
    )
    led = edges.LEADER_CASES, edges.CHAINED_INFERENCE_CASES, edges.CHAINED_TRAINING_CASES
    for cases in (trained, inferred, *led * with_dense, edges.MMA_CASES, edges.TF32_CASES):
        for case in cases.values():
            setting = regions.Setting(
                torch.float32 if case.tf32 else torch.bfloat16, channels_last=True
            )
            call = regions.infer if case.route == "folded" else regions.step
            net = setting.placed(case.build().train(call is regions.step))
            with case.planned():
                is_chosen = any(
                    name in case.has
                    for name in ("covariance", "store_with_leader", "dgrad.pending")
                )
                batch = case.batch if is_chosen else 2  # Their routes are not forced.
                call(regions.fused_anew(net), setting.placed(torch.randn(batch, *case.size[1:])))
    setting = regions.Setting(torch.bfloat16, channels_last=True)
    for case in edges.STEM_CASES.values() if with_dense else ():
        with case.planned():
            net, input = map(setting.placed, (case.build(), torch.randn(2, *case.size[1:])))
            regions.fused_anew(net)(input).sum().backward()


def run_pooled_stems():
    setting = regions.Setting(torch.bfloat16, autocast=True, channels_last=True)
    for gpu, name, pool in itertools.product(
        (gpus.SMALL_HOPPER, gpus.SMALL_AMPERE), ("strips", "tiny"), ("ceiling", "unpadded")
    ):
        net, size = stem_of(name, POOLS[pool])
        model = regions.Autocast(regions.fused_anew(setting.placed(net)), setting)
        input = setting.placed(torch.randn(size))
        with edges.Case(None, 0, "", route="stored", gpu=gpu).planned():
            model(input).sum().backward()
        with edges.Case(None, 0, "", route="folded", gpu=gpu).planned():
            regions.infer(model.eval(), input)


def run_tf32_wgrads():
    dense = dict(size=(3, 72, 14, 13), out_channels=40, layout="nhwc", stride=2, padding=1)
    with regions.cudnn_set(allow_tf32=True):
        for options, route in ((THIN[0], STORED), (STEMS[1], STORED), (dense, DENSE_STORED)):
            run(Layer(**options, requires_grad=("weight",)), route)


def run_concatenations(with_dense):
    names = "concat-odd cross_stage dense shuffle-odd split-input nearest bilinear pyramid odd"
    for setting in (regions.FLOAT32, *[regions.MIXED] * with_dense):
        for case in map(between.CASES.get, names.split()):
            twins = regions.Twins(setting, case.build(), case.size)
            regions.step(twins.fused, twins.input)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-dense", action="store_true", help="skip the kernels that use TMA")
    skipped = "dense" if parser.parse_args().no_dense else None
    wide_routes = [r for r in (*WIDE_ROUTES, *GROUPED_ROUTES, RESIDENT) if r.family != skipped]
    for dtype, layout in itertools.product(DTYPES, ["nchw", "nhwc"]):
        for options in PASSES:
            run(Layer(out_channels=None, dtype=dtype, layout=layout, **options), LIBRARY)
        # cuDNN has no part in these gradients.
        common = dict(dtype=dtype, layout=layout, requires_grad=("bn_weight",))
        for route in THIN_ROUTES:
            for options in THIN:
                run(Layer(**options, **common), route)
            run(Layer(**common), route, poison=True)
        for options in (THIN[1], THIN[4], STEMS[1]) if dtype == torch.float32 else ():
            run(Layer(**options, layout=layout, requires_grad=()), CORRELATED)
    for dtype in HALF_DTYPES:
        run_16_bit_kernels(dtype, wide_routes)
    for dtype in DTYPES:
        run_between_layers(dtype)
    run_tf32_wgrads()
    run_pooled_stems()
    run_regions(with_dense=not skipped)
    run_across_layers(with_dense=not skipped)
    run_concatenations(with_dense=not skipped)
    torch.cuda.synchronize()
    print("every kernel ran")


if __name__ == "__main__":
    main()
