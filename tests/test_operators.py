"""The kernels under torch.compile. Without a GPU, the graphs are traced for a described H100."""

import collections
import dataclasses
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import fused_conv_bn
from fused_conv_bn import _C, _graph
from fused_conv_bn._call import Geometry
from fused_conv_bn._layout import dense_layout
from fused_conv_bn._runtime import compiling, gate, operators
from tests import oracle, routes
from tests.gpus import GPUS
from tests.guards import allocating_with
from tests.layers import Layer, copied, fused, leaves
from tests.models import ResNet, images
from tests.routes import DENSE_STORED, GRAM, LIBRARY, STORED, UNSTORED, WIDE_ROUTES
from tests.test_wide_execution import assert_same_bits, layer_for, step

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.8", reason="it compiles the reference route"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
WAYS = [LIBRARY, STORED, UNSTORED, *WIDE_ROUTES]
every_route = routes.parametrize(*WAYS)


@pytest.fixture(autouse=True)
def fresh_compiler_and_deterministic_cudnn():
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


class Recorder:
    """A back end that runs the graphs as they are, and keeps them."""

    def __init__(self):
        self.graphs = []
        self.backend = aot_autograd(
            fw_compiler=self.keep,
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )

    def keep(self, graph, _):
        self.graphs.append(graph)
        return make_boxed_func(graph.forward)

    def compile(self, function=fused, **options):
        return torch.compile(function, fullgraph=True, backend=self.backend, **options)

    def launches(self):
        """The name and route of each of our operators, graph by graph."""
        found = []
        for node in (node for graph in self.graphs for node in graph.graph.nodes):
            for operator in (operators.train, operators.infer, operators.backward):
                if any(operator is value for value in (node.target, *node.args[:1])):
                    _, (route, *_) = _graph.from_text(node.kwargs.get("graph") or node.args[-1])
                    found.append((operator.name().split("::")[1], route))
        return found


def launches_of(layer, route):
    forward = [("train" if layer.training else "infer", route)]
    return forward + [("backward", route)] * bool(layer.requires_grad)


def residual_layer(way, **options):
    return layer_for(way, **{"residual": "before" if way.adds_residual else None, **options})


def with_batch(layer, batch):
    return dataclasses.replace(layer, size=(batch, *layer.size[1:]))


@pytest.fixture
def described_gpu():
    """Meta tensors pass for an H100's, so graphs are traced and run, but launch nothing."""
    facts = GPUS["H100"].facts()
    with mock.patch.multiple(gate, device_facts=lambda *_: facts, DEVICE_TYPE="meta"):
        yield


@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.label)
def test_one_graph_of_our_operators_serves_every_batch(way, described_gpu):
    layer, recorder = residual_layer(way), Recorder()
    route, compiled = way.name_for(layer.training), recorder.compile(dynamic=True)
    for batch in (6, 31):
        arguments = with_batch(layer, batch).arguments("meta")
        with fused_conv_bn.use_route(route):
            output, *gradients = step(arguments, compiled)
        assert len(output) == batch and output.is_contiguous(memory_format=torch.channels_last)
        for gradient, leaf in zip(gradients, leaves(arguments).values(), strict=False):
            assert (gradient.shape, gradient.dtype) == (leaf.shape, leaf.dtype)
    assert recorder.launches() == launches_of(layer, route)


@pytest.mark.parametrize("convolves", [True, False])
def test_other_channel_counts_get_a_graph_of_their_own(convolves, described_gpu):
    recorder = Recorder()
    compiled = recorder.compile(dynamic=True)
    for channels in (20, 28):
        layer = Layer(out_channels=channels) if convolves else Layer((4, channels, 7), None)
        assert compiled(layer.arguments("meta")).shape[1] == channels
    assert [name for name, _ in recorder.launches()].count("train") == 2


def test_a_fused_model_compiles_to_our_operators(described_gpu):
    model, recorder = fused_conv_bn.fuse(ResNet().to("meta")), Recorder()
    recorder.compile(model)(images("meta")).sum().backward()
    names = [name for name, _ in recorder.launches()]
    assert names == ["train"] * ResNet.LAYERS + ["backward"] * ResNet.LAYERS


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_without_gradients_there_is_one_operator(mode, training, described_gpu):
    recorder = Recorder()
    with mode():
        recorder.compile()(Layer(training=training, requires_grad=()).arguments("meta"))
    assert recorder.launches() == [("train", "recomputed") if training else ("infer", "folded")]


def test_use_route_compiles_again_and_may_refuse(described_gpu):
    arguments, recorder = Layer(requires_grad=()).arguments("meta"), Recorder()
    compiled = recorder.compile()
    for route in ("library", "reference", "stored"):
        with fused_conv_bn.use_route(route):
            compiled(arguments)
    assert recorder.launches() == [("train", "library"), ("train", "stored")]
    with fused_conv_bn.use_route("folded"), pytest.raises(RuntimeError, match="not known before"):
        compiled(arguments)


@pytest.mark.parametrize("strict", [False, True])
def test_export_records_none_of_our_operators(strict, described_gpu):
    layer = fused_conv_bn.ConvBatchNorm2d(3, 8, 3, device="meta").eval()
    program = torch.export.export(layer, (torch.empty(2, 3, 9, 9, device="meta"),), strict=strict)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {call.namespace for call in calls} == {"aten"}


@pytest.mark.gpu
def test_compiled_torch_func_records_none_of_our_operators():
    arguments, recorder = Layer(training=False, requires_grad=()).arguments("cuda"), Recorder()
    gradient = torch.func.grad(lambda sample: fused({**arguments, "input": sample[None]}).sum())
    recorder.compile(gradient)(arguments["input"][0])
    assert recorder.graphs and not recorder.launches()


def test_explain_breaks_the_graph_to_give_its_true_answer():
    compiled = torch.compile(lambda a: fused_conv_bn.explain(**a).reason, backend="eager")
    assert compiled(Layer().arguments("cpu")) == "input is on the cpu device"


def masked_layer(shape, dtype, channels_last, convolves):
    """The graph of a layer whose residual goes into a ReLU. `shape` is its output's."""
    shapes = {"output": shape, "input": shape, "residual": shape}
    if convolves:
        shapes.update(input=(shape[0], 32, *shape[2:]), weight=(shape[1], 32, 1, 1))
    layouts = [dense_layout(size, dtype, channels_last) for size in shapes.values()]
    node = _graph.Layer(
        **dict.fromkeys(_graph.CALL_VALUES) | {name: id for id, name in enumerate(shapes)},
        geometry=Geometry((1, 1), (0, 0), (1, 1), 1, (0, 0)) if convolves else None,
        normalizes=True, channels_last=channels_last, training=True, ranks=(0, 0),
        activation="relu", residual_after_activation=False,
    )  # fmt: skip
    return _graph.graph([node], {id: _graph.Value(each, each) for id, each in enumerate(layouts)})


@pytest.mark.parametrize("gpu", ["H100", "A100", "L4", "RTX 5090"])
def test_the_bound_on_the_masks_size_holds(gpu):
    facts, draw = GPUS[gpu].facts(), random.Random(0)
    planned = collections.Counter()
    for _ in range(10_000):
        shape = [int(2 ** draw.uniform(0, bits)) for bits in (10, 13, 8, 8)]
        dtype, channels_last = draw.choice([torch.float32, torch.float16]), draw.random() < 0.5
        is_gram = dtype == torch.float16 and channels_last and shape[1] % 8 == 0 and facts.wgmma
        route = "gram" if is_gram else "library"
        graph = masked_layer(shape, dtype, channels_last, convolves=is_gram)
        binary = _C.plan(graph, facts, route, False, False, "")
        mask_bytes = dict(binary.saved)["mask"] if isinstance(binary, _C.Program) else 0
        most = compiling._most_mask_bytes(route, graph.output.layout, channels_last)
        assert mask_bytes <= most, shape
        planned[route] += mask_bytes > 0
    assert min(planned.values()) > 100


@every_route
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.SiLU()], ids=str)
def test_compiled_calls_give_eager_bits_at_every_batch(way, activation):
    layer, recorder = residual_layer(way, activation=activation), Recorder()
    compiled = recorder.compile(dynamic=True)
    for batch in (6, 2, 131):
        arguments = with_batch(layer, batch).arguments("cuda")
        with way.forced(layer.training):
            assert_same_bits(step(copied(arguments), compiled), step(arguments))
    assert recorder.launches() == launches_of(layer, way.name_for(layer.training))


@routes.parametrize(LIBRARY, STORED)
@pytest.mark.parametrize(
    "options",
    [
        dict(autocast=True, dtype=torch.bfloat16, residual="after", activation=nn.ReLU6()),
        dict(training=False, scale="per_sample", activation=nn.GELU(), misalignment=1),
        dict(momentum=None, layout="sliced", weight_layout="nhwc", scale=-2.0),
        dict(absent=("bias", "bn_weight", "running_mean", "running_var", "num_batches_tracked")),
        dict(requires_grad=("bn_bias", "residual"), residual="before", other_layout="transposed"),
    ],
    ids=["autocast", "frozen", "strided", "absent", "few gradients"],
)
def test_options_against_the_oracle(way, options):
    layer, recorder = Layer(**options), Recorder()
    with mock.patch.object(oracle, "fused", recorder.compile()):
        oracle.check(layer, way)
    assert recorder.launches() == launches_of(layer, way.name)


@pytest.mark.gpu
def test_a_layer_with_no_convolution():
    layer, recorder = Layer((6, 10, 7), None), Recorder()
    with mock.patch.object(oracle, "fused", recorder.compile()):
        oracle.check(layer, LIBRARY)
    assert recorder.launches() == launches_of(layer, "library")


@routes.parametrize(LIBRARY, STORED)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_uneven_padding(way):
    layer, recorder = Layer(kernel=(2, 4), padding="same"), Recorder()
    with mock.patch.object(oracle, "fused", recorder.compile()):
        oracle.check(layer, way)
    assert recorder.launches() == launches_of(layer, way.name)


@routes.parametrize(LIBRARY, GRAM, routes.DEPTHWISE_FOLDED)
def test_inductor_gives_eager_bits(way):
    layer, compiled = residual_layer(way), torch.compile(fused, fullgraph=True, dynamic=True)
    for batch in (6, 31):
        arguments = with_batch(layer, batch).arguments("cuda")
        with way.forced(layer.training):
            assert_same_bits(step(copied(arguments), compiled), step(arguments))


@routes.parametrize(DENSE_STORED)
def test_compiled_checkpointing_updates_the_statistics_once(way):
    arguments, recorder = residual_layer(way).arguments("cuda"), Recorder()
    compiled = recorder.compile(lambda a: checkpoint(lambda: fused(a), use_reentrant=False))
    with way.forced(training=True):
        ours, eager = step(copied(arguments), compiled), step(arguments)
    assert_same_bits(ours[:-3], eager[:-3])
    torch.testing.assert_close(ours[-3:], eager[-3:], rtol=0, atol=5e-7)  # PyTorch blends these.
    assert set(recorder.launches()) == {("train", "stored"), ("backward", "stored")}


class OperatorCalls(TorchDispatchMode):
    """Collects copies of the arguments with which our operators are called."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fused_conv_bn":
            copies = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), args)
            self.calls.append((operator, copies))
        return operator(*args, **kwargs or {})


def zeroed_allocations():
    """opcheck compares the saved buffers too, whose padding no kernel writes."""
    return allocating_with(
        lambda shape, strides, dtype: torch.empty_strided(
            shape, strides, dtype=dtype, device="cuda"
        ).zero_()
    )


@every_route
def test_opcheck(way):
    layer, recorded = residual_layer(way, size=(4, 40, 9, 9)), []

    def backend(graph, inputs):
        (node,) = (node for node in graph.graph.nodes if node.target is compiling.layer)
        placeholders = dict(zip(graph.graph.nodes, inputs, strict=False))
        recorded.extend(torch.fx.node.map_arg(node.args, placeholders.get))
        return graph

    with way.forced(layer.training), zeroed_allocations():
        torch.compile(fused, fullgraph=True, backend=backend)(layer.arguments("cuda"))
        with OperatorCalls() as mode:
            output = compiling.layer(*recorded)
            if output.requires_grad:
                output.backward(torch.randn_like(output))
        assert len(mode.calls) == len(launches_of(layer, way.name))
        for operator, arguments in [(compiling.layer, recorded), *mode.calls]:
            torch.library.opcheck(operator, tuple(arguments))
