"""Programs as registered operators, which is how a compiled graph launches them.

An operator gets its graph as text. A graph of one layer may serve many sizes. Its route is fixed,
and so is all that decides the results' dtypes, strides and sizes; the tiles are planned for each
size when it comes. The operators accept any strides.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_conv_bn import _graph
from fused_conv_bn._graph import CALL_VALUES, Graph, Scalars, Value
from fused_conv_bn._layout import Layout, bytes_layout, conform, dense_layout, empty
from fused_conv_bn._runtime import execute, gate
from fused_conv_bn._runtime.program import Obstacle, Program, Target

library = torch.library.Library("fused_conv_bn", "DEF")

# The forward operators' tensors, as Layer names them.
TENSORS = (
    *("input", "weight", "bias", "bn_weight", "bn_bias", "residual", "sample_scale"),
    *("running_mean", "running_var", "num_batches_tracked"),
)
_parse = functools.lru_cache(4096)(_graph.from_text)


def _resized(graph: Graph, input_shape: Sequence[int], shape: Sequence[int]) -> Graph:
    """For a dense input and output of these sizes. With no ``input_shape``, as it is."""
    if not input_shape:
        return graph
    layer: Any = graph.nodes[0]
    per_sample = (shape[0], *[1] * (len(shape) - 1))
    shapes = {layer.input: input_shape, layer.residual: shape, layer.output: shape}
    shapes[layer.sample_scale] = per_sample

    def resized(layout: Layout | None, size: Sequence[int]) -> Any:
        if layout is None:
            return None
        return dense_layout(size, layout.dtype, layout != dense_layout(layout.shape, layout.dtype))

    values = {
        id: Value(*(resized(layout, shapes[id]) for layout in value)) if id in shapes else value
        for id, value in graph.values.items()
    }
    return graph._replace(values=values)


@functools.lru_cache(4096)
def _plan(
    text: str,
    input_shape: tuple[int, ...],
    shape: tuple[int, ...],
    device: int,
    statistics: tuple[Layout, ...] = (),
) -> Program:
    """``statistics`` are the running ones' layouts: being written, they cannot be copied."""
    graph, settings = _parse(text)
    graph, target = _resized(graph, input_shape, shape), Target(*settings)
    for name, layout in zip(("running_mean", "running_var"), statistics, strict=False):
        graph.values[CALL_VALUES[name]] = Value(layout, None)
    program = gate.plan_graph(graph, device, target)
    if isinstance(program, Obstacle):
        raise RuntimeError(
            f"the graph was compiled for the {target.route!r} route, which cannot serve an input "
            f"of size {list(input_shape)}: {program.reason}. Compile with dynamic=False."
        )
    if program.needs_grad:  # An operator's results must not share memory.
        program.lay_out_gradients(set(program.binary.gradients))
    return program


def _forward(*operands: Any) -> tuple[Tensor, Tensor]:
    *tensors, eps, scale, slope, momentum, shape, saved_bytes, text = operands
    input, by_id = tensors[0], dict(zip(map(CALL_VALUES.get, TENSORS), tensors, strict=True))
    statistics = tuple(Layout.of(tensor) for tensor in tensors[7:9] if tensor is not None)
    program = _plan(text, tuple(input.shape), tuple(shape), input.get_device(), statistics)
    if program.binary.saved_bytes > saved_bytes:
        raise RuntimeError(
            f"the graph has too little room for what an input of size {list(input.shape)} saves "
            "for backward. Compile with dynamic=False."
        )
    with torch.cuda.device(program.device):
        values = program.graph.values
        arguments = [conform(by_id[id], values[id].layout) for id in program.graph.arguments]
        arena = empty(*bytes_layout(saved_bytes))
        scalars = ((eps, scale, slope, momentum),)
        return execute.forward(program, arguments, scalars, None, arena), arena


def _fake(like: Tensor, layout: Any) -> Tensor:
    return like.new_empty_strided(layout.shape, layout.strides, dtype=layout.dtype)


def _fake_forward(input: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    *_, shape, saved_bytes, text = operands
    output = _resized(_parse(text)[0], input.shape, shape).output
    return _fake(input, output.layout), _fake(input, bytes_layout(saved_bytes))


def _backward(
    grad_output: Tensor,
    saved: Sequence[Tensor],
    numbers: Sequence[float],
    written: Sequence[int],
    input_shape: Sequence[int],
    text: str,
) -> list[Tensor]:
    program = _plan(text, tuple(input_shape), tuple(grad_output.shape), grad_output.get_device())
    scalars = tuple((0.0, *pair, 0.0) for pair in zip(numbers[::2], numbers[1::2], strict=True))
    with torch.cuda.device(program.device):
        saved = execute.restored(program, saved)
        found = execute.backward(program, saved, grad_output, scalars)
    return [found[index] for index in written]


def _fake_backward(grad_output: Tensor, *operands: Any) -> list[Tensor]:
    *_, written, input_shape, text = operands
    graph = _resized(_parse(text)[0], input_shape, grad_output.shape)
    return [_fake(grad_output, graph.values[graph.arguments[index]].gradient) for index in written]


def _define(schema: str, kernel: Any, fake: Any) -> Any:
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, kernel, "CUDA")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # The caller differentiates.
    torch.library.register_fake(f"fused_conv_bn::{name}", fake, lib=library)
    return getattr(torch.ops.fused_conv_bn, name).default


# The results are the output and the saved arena.
_FORWARD = (
    "{}(Tensor input, Tensor? weight, Tensor? bias, Tensor? bn_weight, Tensor? bn_bias, "
    "Tensor? residual, Tensor? sample_scale, Tensor{}? running_mean, Tensor{}? running_var, "
    "Tensor{}? num_batches_tracked, float eps, float scale, float slope, float? momentum, "
    "SymInt[] shape, SymInt saved_bytes, str graph) -> (Tensor, Tensor)"
)
train = _define(_FORWARD.format("train", "(a!)", "(b!)", "(c!)"), _forward, _fake_forward)
infer = _define(_FORWARD.format("infer", "", "", ""), _forward, _fake_forward)

# The gradients of the arguments that `written` counts. `numbers` has each node's scale and slope.
backward = _define(
    "backward(Tensor grad_output, Tensor[] saved, float[] numbers, int[] written, "
    "SymInt[] input_shape, str graph) -> Tensor[]",
    _backward,
    _fake_backward,
)


def gradients(
    program: Program,
    saved: Sequence[Tensor],
    grad_output: Tensor,
    scalars: Sequence[Scalars],
    input_shape: Sequence[int],
) -> list[Tensor]:
    """As ``execute.backward``. An operator cannot return its operand, so that is done here."""
    numbers = [number for each in scalars for number in each[1:3]]
    written = [index for index in range(program.differentiable) if index not in program.passed]
    results = iter(backward(grad_output, saved, numbers, written, input_shape, program.text))
    return [
        grad_output if index in program.passed else next(results)
        for index in range(program.differentiable)
    ]
