"""The table of what is fused in a model, and what is not."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fused_conv_bn import _tables
from fused_conv_bn._torch_compat import has_global_hooks
from fused_conv_bn.fusion import _binding, _blocks, _known
from fused_conv_bn.fusion._matching import Chain, Match
from fused_conv_bn.fusion._tracer.nodes import Place
from fused_conv_bn.modules import _ConvBatchNorm

# What fuse() does not take, though a user might expect it to.
_OTHER_NORMS = (nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class Row(NamedTuple):
    block: str
    norm: str  # Relative to the block.
    fused: str
    skipped: str


class Report:
    """``rows`` has one entry for each BatchNorm, and ``notes`` are the lines below the table."""

    def __init__(self, rows: list[Row], notes: list[str]) -> None:
        self.rows, self.notes = rows, notes

    def __repr__(self) -> str:
        header = Row("block", "BatchNorm", "fused", "skipped, and why")
        return "\n".join([*_tables.lines(header, self.rows), "", *self.notes])


class _Sighting(NamedTuple):
    block: str
    match: Match


def make_report(model: nn.Module) -> Report:
    modules = dict(model.named_modules())
    obstacles: dict[str, str] = {}
    sightings: dict[int, list[_Sighting]] = {}  # For each norm, outermost block first.
    bare: set[int] = set()  # The convolutions that run in regions with no BatchNorm.
    paths = {id(module): path for path, module in modules.items()}
    for module in _blocks.holding_layers(list(modules.values())):
        path = paths[id(module)]
        fused = _binding.fused_methods(module)
        for method in dict.fromkeys(("forward", *fused)):
            analysis = _blocks.analyze(module, method)
            if obstacle := _obstacle(module, method, analysis):
                # A ModuleList is never called.
                if method == "forward" and type(module).forward is not nn.Module.forward:
                    obstacles[path] = obstacle
                continue
            for match in analysis.matches:
                if match.chain.place and (method in fused or len(match.chain.nodes) == 1):
                    norm = match.chain.place.module
                    sightings.setdefault(id(norm), []).append(_Sighting(path, match))
            bare.update(_bare_convolutions(analysis) if method in fused else ())
            for callee, remark in _unseen_children(analysis):
                obstacles.setdefault(_join(path, callee), remark)

    rows = [
        _row(path, modules, sightings.get(id(module), []), obstacles)
        for path, module in modules.items()
        if _blocks.is_norm(module)
    ]
    return Report(rows, list(_notes(model, rows, len(bare))))


def _bare_convolutions(analysis: _blocks.Analysis) -> Iterator[int]:
    for group in (group for found in analysis.regions for group in found.groups):
        if isinstance(group, Chain) and group.norm is None and isinstance(group.filter, Place):
            yield id(group.filter.module)


def _obstacle(module: nn.Module, method: str, analysis: _blocks.Analysis) -> str | None:
    if obstacle := _binding.obstacle(module, method) or analysis.trace.obstacle:
        return obstacle
    if analysis.is_worthwhile and method not in _binding.fused_methods(module):
        return "fuse() has not been called on it"
    if analysis.is_worthwhile and _blocks.has_given_up(module, method):
        return f"it has been traced for {_blocks.VARIANT_LIMIT} states; call fuse() again"
    return None


def _unseen_children(analysis: _blocks.Analysis) -> Iterator[tuple[str, str]]:
    """The path of each, and why the trace did not look inside."""
    for node in analysis.trace.nodes:
        if node.remark and node.callee is not None:
            is_forward = node.label.startswith(f"{node.callee.path} (")
            yield node.callee.path, node.remark if is_forward else f"{node.label}: {node.remark}"


def _join(block: str, path: str) -> str:
    return ".".join(filter(None, (block, path)))


def _row(
    path: str, modules: dict[str, nn.Module], sightings: list[_Sighting], obstacles: dict[str, str]
) -> Row:
    parent, _, name = path.rpartition(".")
    if path and type(modules[parent]).__base__ is _ConvBatchNorm:
        return Row(parent or "(model)", name, *_of_our_layer(modules[parent]))
    if isinstance(modules[path], _blocks.LAZY_NORMS):
        return Row(parent or "(model)", name, "", "it is lazy: call the model once, then fuse()")
    block, fused, skipped = parent, "", []
    if sightings:
        # The innermost block that holds the longest chain; the outermost one saw the most.
        holder, match = max(reversed(sightings), key=lambda each: len(each.match.chain.nodes))
        chain = match.chain
        if chain.place and chain.place.path:  # Otherwise the holder is the norm itself.
            block, name = holder, chain.place.path
        widest = next(each for each in sightings if len(each.match.chain.nodes) == len(chain.nodes))
        skipped = list(widest.match.skipped.values())
        fused = " + ".join(_parts(chain)) if chain.fuses else ""
        if chain.convolution or not widest.match.chain.nodes[0].inputs[0].is_argument:
            return _finished_row(block, name, fused, skipped)
    # Nothing is known of its input, so say what kept the trace from seeing that.
    steps = path.split(".")
    for depth in range(len(steps), -1, -1):
        ancestor = ".".join(steps[:depth])
        if ancestor in obstacles:
            skipped.append(f"{ancestor or 'the model'}: {obstacles[ancestor]}")
            break
    return _finished_row(block, name, fused, skipped)


def _finished_row(block: str, name: str, fused: str, skipped: list[str]) -> Row:
    reasons = "; ".join(filter(None, skipped))
    if not fused and not reasons:
        reasons = "no convolution or activation is next to it"
    return Row(block or "(model)", name, fused, reasons)


def _of_our_layer(layer: Any) -> tuple[str, str]:
    """What one of our own modules fuses, and why it does not."""
    if obstacle := layer._obstacle():
        return "", f"a {type(layer).__name__}: {obstacle}"
    return f"conv + norm, as a {type(layer).__name__}", ""


def _parts(chain: Chain) -> Iterator[str]:
    if chain.convolution:
        yield "conv"
    yield "norm" if chain.recipe.frozen_eps is None else "frozen norm"
    if chain.scale is not None:
        yield "scale"
    if chain.stochastic_depth:
        yield "stochastic depth"
    ending = ["add"] if chain.residual else []
    if chain.activation.name != "none":
        name = "prelu" if chain.prelu else chain.activation.name
        ending.insert(0 if chain.residual_after_activation else 1, name)
    yield from ending


def uncovered_norms(model: nn.Module) -> Iterator[str]:
    counts = Counter(
        kind.__name__ for each in model.modules() for kind in _OTHER_NORMS if isinstance(each, kind)
    )
    for name, count in counts.items():
        yield f"{name} is not covered, and runs as in PyTorch. The model has {count}."


def _notes(model: nn.Module, rows: list[Row], bare: int) -> Iterator[str]:
    fused = [row.fused for row in rows if row.fused]
    paired = sum(parts.startswith("conv") for parts in fused)
    yield f"{len(fused)} of {len(rows)} BatchNorms are fused, {paired} with their convolution."
    if bare:
        yield f"Convolutions that have no BatchNorm behind them and are fused: {bare}."
    yield from uncovered_norms(model)
    if not fused and not bare:
        return
    if has_global_hooks():
        yield "A global module hook is registered. Until it is removed, every block runs unfused."
    if any("frozen" in parts for parts in fused):
        yield "Under autocast a fused FrozenBatchNorm2d returns 16 bits, as nn.BatchNorm2d does."
    convolutions = [
        each for each in model.modules() if isinstance(each, _known.CONVOLUTION_CLASSES)
    ]
    weights = [weight for conv in convolutions for weight in conv.parameters() if weight.dim() > 2]
    if any(not weight.is_cuda for weight in weights):
        yield "The model is not on a CUDA GPU, so its layers run as plain PyTorch, no faster."
    for name, wanted in (("NCHW", torch.channels_last), ("NCDHW", torch.channels_last_3d)):
        if any(w.dim() == len(name) and not w.is_contiguous(memory_format=wanted) for w in weights):
            yield f"The weights are {name}. model.to(memory_format={wanted}) saves copies."
    dtypes = {weight.dtype for weight in weights}
    if torch.float64 in dtypes:
        yield "The weights are float64, which runs as plain PyTorch, no faster."
    if torch.float32 in dtypes and not torch.is_autocast_enabled("cuda"):
        yield "The weights are float32. Calls under bfloat16 or float16 autocast are faster."
