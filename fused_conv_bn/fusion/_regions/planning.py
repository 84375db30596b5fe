"""Plans a region's members for one signature, up to the first that must run alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_conv_bn import _C, _graph
from fused_conv_bn._graph import Concat, Graph, Layer, Node, Pool, Scalars, Upsample, Value
from fused_conv_bn._layout import dense_layout
from fused_conv_bn._runtime import autograd, gate, profiling
from fused_conv_bn._runtime.cache import SignatureCache
from fused_conv_bn._runtime.program import Obstacle, Program
from fused_conv_bn._torch_compat import is_cudnn_enabled
from fused_conv_bn.fusion import _layer
from fused_conv_bn.fusion._regions import cutting
from fused_conv_bn.fusion._regions.describing import POINTWISE, Described, Describer
from fused_conv_bn.fusion._regions.region import Memo, Region


class Segment:
    def __init__(
        self, region: Region, members: range, described: Sequence[Described], program: Program
    ) -> None:
        self.program, self._first_input = program, region.members[members.start].images[0]
        self.dying = dying(region, members)
        self._named_after = [region.members[index].named_after for index in members]
        self._scalars = [
            (each.scalars, region.momentum_index.get(each.momentum_of)) for each in described
        ]
        self._latest: tuple[Any, tuple[Scalars, ...]] = None, ()
        self._draws: list[Any] = [
            (
                each.node.sample_scale,
                region.members[index].recipe,
                program.graph.values[each.node.output].layout,
            )
            for index, each in zip(members, described, strict=True)
            if isinstance(each.node, Layer) and each.node.sample_scale is not None
        ]

    def run(self, modules: Sequence[Any], values: list[Any], momenta: tuple[Any, ...]) -> Tensor:
        known, scalars = self._latest
        if known != momenta:
            scalars = tuple(
                each if at is None else (*each[:3], momenta[at]) for each, at in self._scalars
            )
            self._latest = momenta, scalars
        for id, recipe, layout in self._draws:
            like = values[self._first_input]
            values[id] = _layer.drawn_scale(recipe, like, layout.shape, layout.dtype)
        call = self.program, self.program.pick_arguments(values), scalars
        if profiling.is_on():
            names = profiling.names_of(
                [None if at is None else modules[at] for at in self._named_after]
            )
            return profiling.named(names, autograd.run, *call)
        return autograd.run(*call)


def dying(region: Region, members: range) -> list[int]:
    """The images that no later member reads."""
    read = {id for index in members for id in region.members[index].images}
    return [id for id in read if region.last_use[id] < members.stop]


class Stretch:
    """Segments, each under the index of its last member, and then the member at ``stop``, alone."""

    def __init__(
        self, region: Region, start: int, modules: Sequence[Any], values: Sequence[Any], memo: Memo
    ) -> None:
        describer, described = Describer(region, modules, values, memo), []
        for index in range(start, len(region.members)):
            if (each := describer.describe(index)) is None:
                break
            described.append(each)
        while isinstance(
            segments := _Planner(region, start, described, describer, memo).plan(), int
        ):
            del described[segments - start :]
        self.segments, self.stop, self.memo = segments, start + len(described), memo
        self.following = SignatureCache[Stretch]()  # By that member's output.
        is_whole = len(described) == len(region.members) and len(segments) == 1
        self.whole = segments[self.stop - 1] if is_whole else None


def _may_absorb(reader: Node, writer: Node, values: Mapping[int, Value]) -> bool:
    """The writer's value, by one of the rules in csrc/planner/edges.h."""
    if not isinstance(writer, Layer):
        return False
    if isinstance(reader, Layer) and reader.residual == writer.output:  # A shortcut.
        return True
    value = values[writer.output].layout
    if writer.output not in reader.images() or writer.geometry is None or value.dtype.itemsize != 2:
        return False
    if isinstance(reader, Pool):
        return reader.average is None and values[writer.input].layout.shape[1] <= _C.THIN_CHANNELS
    if not isinstance(reader, Layer) or reader.geometry is None:
        return False
    return reader.geometry.groups == value.shape[1] and writer.geometry[:4] == POINTWISE


class _Planner:
    def __init__(
        self,
        region: Region,
        start: int,
        described: list[Described],
        describer: Describer,
        memo: Memo,
    ) -> None:
        self._known_programs = memo.programs
        self._region, self._values, self._device = region, describer.values, describer.device or 0
        self._members = range(start, start + len(described))
        self._described = dict(zip(self._members, described, strict=True))

    def plan(self) -> dict[int, Segment] | int:
        """Or the index of a member that the planner declines."""
        if not self._members:
            return {}
        cuts = list(cutting.segments(self._region, self._members, self._facts()))
        choices = [self._programs(cuts, turns) for turns in (False, True)[: 1 + self._may_turn()]]
        planned = [programs for programs in choices if not isinstance(programs, int)]
        if not planned:
            return max(index for index in choices if isinstance(index, int))
        best = min(planned, key=lambda programs: sum(each.binary.cycles for each in programs))
        return {
            cut[-1]: Segment(self._region, cut, [self._described[index] for index in cut], program)
            for cut, program in zip(cuts, best, strict=True)
        }

    def _facts(self) -> cutting.Facts:
        values, nodes = self._values, {index: each.node for index, each in self._described.items()}
        images = {id for node in nodes.values() for id in (*node.images(), node.output)}
        gradients = {
            index: [values[id].gradient for id in node.parameters() if id is not None]
            for index, node in nodes.items()
        }
        return cutting.Facts(
            {id: values[id].layout.bytes for id in images if id is not None},
            {index: sum(each.bytes for each in own if each) for index, own in gradients.items()},
            any(values[node.output].gradient is not None for node in nodes.values()),
            {
                index
                for index in self._members[:-1]
                if _may_absorb(nodes[index + 1], nodes[index], values)
            }
            | self._before_concats(),
            {index for index, node in nodes.items() if self._may_overwrite(index, node)},
        )

    def _may_overwrite(self, index: int, node: Node) -> bool:
        """Its residual, as in csrc/planner/overwriting.h."""
        if not isinstance(node, Layer) or node.residual in (None, node.input):
            return False
        writer = node.residual - self._region.inputs
        return writer in self._members and self._region.last_use[node.residual] == index

    def _before_concats(self) -> set[int]:
        """The members between a concatenation and the earliest that it reads."""
        found, first = set(), self._members.stop
        for index, (node, *_) in reversed(self._described.items()):
            if first <= index:
                found.add(index)
            if isinstance(node, Concat):
                first = min(first, *(piece.value - self._region.inputs for piece in node.pieces))
        return found

    def _may_turn(self) -> bool:
        """Whether to try channels_last throughout. Only with tensor cores is cuDNN faster in it."""
        in_nchw = [each.node.output for each in self._described.values() if not each.channels_last]
        if not in_nchw or not is_cudnn_enabled():
            return False
        is_narrow = all(self._values[id].layout.dtype != torch.float32 for id in in_nchw)
        return is_narrow or gate.allows_tf32()

    def _programs(self, cuts: list[range], turns: bool) -> list[Program] | int:
        inner = self._inner_values(turns)
        programs = []
        for cut in cuts:
            graph = self._graph(cut, inner, turns)
            images = (graph.values[id] for id in graph.images() if id is not None)
            key = (self._device, graph.nodes, graph.output, *images)
            program = self._known_programs.get(key) or gate.plan_graph(graph, self._device)
            if isinstance(program, Obstacle):
                return cut[program.node]
            self._known_programs[key] = program
            programs.append(program)
        return programs

    def _inner_values(self, turns: bool) -> dict[int, Value]:
        """The outputs that only these members read. They stay in the format that they come in."""
        inner: dict[int, Value] = {}
        read_as: dict[int | None, set[torch.dtype]] = {}  # What later members convert each to.
        for index, (node, *_) in reversed(self._described.items()):
            (shape, _, dtype), gradient = self._values[node.output]
            last_use = self._region.last_use.get(node.output, self._members.stop)
            if last_use < self._members.stop and not self._region.members[index].escapes:
                # Autocast upsamples in float32, only for the next convolution to round the result.
                if isinstance(node, (Concat, Upsample)) and len(read_as[node.output]) == 1:
                    dtype = min(dtype, *read_as[node.output], key=lambda each: each.itemsize)
                layout = dense_layout(shape, dtype, turns or getattr(node, "channels_last", True))
                inner[node.output] = Value(layout, gradient and layout)
            for id in node.images():
                read_as.setdefault(id, set()).add(dtype)
        return inner

    def _graph(self, cut: range, inner: dict[int, Value], turns: bool) -> Graph:
        nodes, values = [], {}
        for node, channels_last, *_ in map(self._described.__getitem__, cut):
            for id in (*_graph.operands(node), node.output):
                if id not in values:
                    value = values[id] = inner.get(id) or self._values[id]
                    if id not in inner and id in node.images():
                        values[id] = _graph.image(value.layout, bool(value.gradient), channels_last)
            if turns and isinstance(node, (Layer, Concat)):
                node = node._replace(channels_last=True)
            nodes.append(node)
        return _graph.graph(nodes, values)
