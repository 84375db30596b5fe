"""The table of what is fused in a model, and what is not."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fused_conv_bn import _tables
from fused_conv_bn._torch_compat import has_global_hooks
from fused_conv_bn.fusion import _binding, _blocks, _known
from fused_conv_bn.fusion._matching import Chain, Match
from fused_conv_bn.fusion._tracer.nodes import Role
from fused_conv_bn.modules import ConvBatchNorm2d

# What fuse() does not take, though a user might expect it to.
_OTHER_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm3d, nn.LazyBatchNorm1d, nn.LazyBatchNorm3d)
_OTHER_NORMS = (nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
# Their results are no batches of images.
_OTHER_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose3d)
_OTHER_FUNCTIONS = (F.linear, F.conv1d, F.conv3d, F.conv_transpose1d, F.conv_transpose3d)
_NOT_4D = "its input is not 4D, and only 2D layers are fused"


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
    paths = {id(module): path for path, module in modules.items()}
    for module in _blocks.holding_norms(list(modules.values())):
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
                if method in fused or len(match.chain.nodes) == 1:
                    norm = match.chain.place.module
                    sightings.setdefault(id(norm), []).append(_Sighting(path, match))
            for callee, remark in _unseen_children(analysis):
                obstacles.setdefault(_join(path, callee), remark)

    has_images = may_have_images(model)
    rows = []
    for path, module in modules.items():
        seen = sightings.get(id(module), [])
        if _is_for_other_ranks(module, seen, has_images):
            block, _, name = path.rpartition(".")
            rows.append(Row(block or "(model)", name, "", _NOT_4D))
        elif _blocks.is_norm(module):
            rows.append(_row(path, modules, seen, obstacles))
    return Report(rows, list(_notes(model, rows)))


def may_have_images(model: nn.Module) -> bool:
    def has(kinds: tuple[type, ...]) -> bool:
        return any(isinstance(module, kinds) for module in model.modules())

    return has((nn.Conv2d, nn.ConvTranspose2d)) or not has(_OTHER_LAYERS)


def _is_for_other_ranks(module: nn.Module, sightings: list[_Sighting], has_images: bool) -> bool:
    """A SyncBatchNorm takes any rank, which only the layers around it tell."""
    if not isinstance(module, nn.SyncBatchNorm):
        return isinstance(module, _OTHER_BATCH_NORMS)
    chains = [each.match.chain for each in sightings]
    if any(chain.convolution for chain in chains):
        return False
    writers = [_known.callee_of(chain.norm.inputs[0]) for chain in chains]
    return not has_images or any(
        issubclass(each, _OTHER_LAYERS) if isinstance(each, type) else each in _OTHER_FUNCTIONS
        for each in writers
    )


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
    if path and type(modules[parent]) is ConvBatchNorm2d:
        return Row(parent or "(model)", name, *_of_our_layer(modules[parent]))
    if isinstance(modules[path], nn.LazyBatchNorm2d):
        return Row(parent or "(model)", name, "", "it is lazy: call the model once, then fuse()")
    block, fused, skipped = parent, "", []
    if sightings:
        # The innermost block that holds the longest chain; the outermost one saw the most.
        holder, match = max(reversed(sightings), key=lambda each: len(each.match.chain.nodes))
        chain = match.chain
        if chain.place.path:  # Otherwise the holder is the norm itself.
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
    """What a ConvBatchNorm2d fuses, and why it does not."""
    if obstacle := layer._obstacle():
        return "", f"a ConvBatchNorm2d: {obstacle}"
    return "conv + norm, as a ConvBatchNorm2d", ""


def _parts(chain: Chain) -> Iterator[str]:
    if chain.convolution:
        yield "conv"
    yield "frozen norm" if chain.norm.role is Role.FROZEN_NORM else "norm"
    if chain.scale is not None:
        yield "scale"
    if chain.stochastic_depth:
        yield "stochastic depth"
    ending = ["add"] if chain.residual else []
    if chain.activation.name != "none":
        ending.insert(0 if chain.residual_after_activation else 1, chain.activation.name)
    yield from ending


def uncovered_norms(model: nn.Module) -> Iterator[str]:
    counts = Counter(
        kind.__name__ for each in model.modules() for kind in _OTHER_NORMS if isinstance(each, kind)
    )
    for name, count in counts.items():
        yield f"{name} is not covered, and runs as in PyTorch. The model has {count}."


def _notes(model: nn.Module, rows: list[Row]) -> Iterator[str]:
    fused = [row.fused for row in rows if row.fused]
    paired = sum(parts.startswith("conv") for parts in fused)
    yield f"{len(fused)} of {len(rows)} BatchNorms are fused, {paired} with their convolution."
    yield from uncovered_norms(model)
    if not fused:
        return
    if has_global_hooks():
        yield "A global module hook is registered. Until it is removed, every block runs unfused."
    if any("frozen" in parts for parts in fused):
        yield "Under autocast a fused FrozenBatchNorm2d returns 16 bits, as nn.BatchNorm2d does."
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    weights = [weight for conv in convolutions for weight in conv.parameters() if weight.dim() == 4]
    if any(not weight.is_cuda for weight in weights):
        yield "The model is not on a CUDA GPU, so its layers run as plain PyTorch, no faster."
    if any(not weight.is_contiguous(memory_format=torch.channels_last) for weight in weights):
        yield "The weights are NCHW. model.to(memory_format=torch.channels_last) saves copies."
    dtypes = {weight.dtype for weight in weights}
    if torch.float64 in dtypes:
        yield "The weights are float64, which runs as plain PyTorch, no faster."
    if torch.float32 in dtypes and not torch.is_autocast_enabled("cuda"):
        yield "The weights are float32. Calls under bfloat16 or float16 autocast are faster."
