"""What would help? Only what applies to this model, as it ran."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn

from fused_conv_bn._comparing.forms import Form
from fused_conv_bn._comparing.result import Layer, Speed
from fused_conv_bn._runtime import gate
from fused_conv_bn._torch_compat import has_global_hooks
from fused_conv_bn.fusion import _report

_REASONS = 5  # Of each kind, the most frequent.


def advise(fused: Form, speeds: Mapping[str, Speed], layers: list[Layer]) -> Iterator[str]:
    yield from _of_the_setting(fused, speeds, layers)
    rows = _report.make_report(fused.model).rows
    if not rows:
        yield "The model has no BatchNorm, so there is nothing to fuse."
    unfused = [
        (f"{row.block}.{row.norm}".removeprefix("(model)."), row.skipped)
        for row in rows
        if not row.fused
    ]
    yield from _by_reason(unfused, "not fused")
    if fused.work.device.type == "cuda":
        plain = [(layer.name, layer.reason) for layer in layers if layer.route == "reference"]
        yield from _by_reason(plain, "run as plain PyTorch")
    yield from _report.uncovered_norms(fused.model)


def _of_the_setting(fused: Form, speeds: Mapping[str, Speed], layers: list[Layer]) -> Iterator[str]:
    work = fused.work
    if work.device.type != "cuda":
        yield "Move the model to a CUDA GPU. On the CPU it runs as plain PyTorch, no faster."
        return
    facts = gate.device_facts(work.device.index, gate.allow_wgmma)
    if isinstance(facts, str):
        yield f"No kernel can run: {facts}"
    elif has_global_hooks():
        yield "Remove the global module hook. While it is registered, every block runs unfused."
    elif work.dtype == torch.float64:
        yield "There are no kernels for float64. Use float32, or 16 bits."
    elif any(layer.route != "reference" for layer in layers):
        if speeds["fused"].limit == "host":
            yield "The GPU waits for the host, so a larger batch would gain more."
        if work.dtype == torch.float32 and not work.autocast:
            yield "Run under torch.autocast. The fastest kernels take bfloat16 and float16."
        elif not all(map(_is_channels_last, fused.model.modules())):
            yield "Call model.to(memory_format=torch.channels_last), which saves copies."
        if not torch.backends.cudnn.benchmark and any(each.route == "library" for each in layers):
            yield "If sizes do not vary, set torch.backends.cudnn.benchmark = True."


def _is_channels_last(module: nn.Module) -> bool:
    is_conv = isinstance(module, nn.Conv2d)
    weights = (each for each in module.parameters(recurse=False) if is_conv and each.dim() == 4)
    return all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights)


def _by_reason(named_reasons: Iterable[tuple[str, str]], state: str) -> Iterator[str]:
    """Blocks of one class give the same reason, each after its own name."""
    names: dict[str, list[str]] = {}
    for name, reason in named_reasons:
        block, _, rest = reason.partition(": ")
        is_about_block = rest and (block == "the model" or f"{name}.".startswith(f"{block}."))
        names.setdefault(rest if is_about_block else reason, []).append(
            block if is_about_block else name
        )
    for reason, found in sorted(names.items(), key=lambda item: -len(item[1]))[:_REASONS]:
        count = "1 BatchNorm is" if len(found) == 1 else f"{len(found)} BatchNorms are"
        yield f"{count} {state}. First, {found[0] or 'the model'}: {reason}"
