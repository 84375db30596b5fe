"""Is it right? One step of the plain and the fused model, each against a higher precision."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fused_conv_bn._comparing.forms import Form, Work, keeping_random_state
from fused_conv_bn._comparing.result import Error
from fused_conv_bn._torch_compat import allows_tf32_convolutions, without_tf32

# Two right implementations' errors differ by chance, by less than this.
_FACTOR, _ROUNDINGS = 3, 4
# A rounding that takes one ReLU's input across zero can move a small model's gradients this far.
_KINK = 0.1
# A tensor this much smaller than the largest may be all rounding, as is the gradient of a bias
# before a BatchNorm. Its error is taken over the largest one's size.
_NEGLIGIBLE = 1e-3
_TELLS_LITTLE = 0.3  # An error of PyTorch's own that would hide one of ours.
_TF32_EPS = 2**-10

# They draw other numbers in another dtype or layout.
_DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)

_Results = dict[str, list[Tensor | None]]


class Checked(NamedTuple):
    is_right: bool | None
    verdict: str
    errors: dict[str, Error]


def check(work: Work) -> Checked:
    if torch.is_grad_enabled():
        # Gives autograd's thread its CUDA context. cuBLAS warns if it is the first to run there.
        torch.ones((), device=work.device, requires_grad=True).square().backward()
    plain, fused = _run(work, "plain"), _run(work, "fused")
    eps = torch.finfo(work.autocast or work.dtype).eps
    if work.dtype == torch.float32 and work.device.type == "cuda" and allows_tf32_convolutions():
        eps = max(eps, _TF32_EPS)
    dtype = torch.float32 if eps >= _TF32_EPS else torch.float64
    name = str(dtype).removeprefix("torch.")
    try:
        exact = _run(work, "plain", dtype)
    except (RuntimeError, TypeError, ValueError) as error:
        differences = (f"{kind} by {_error(fused[kind], plain[kind]):.1e}" for kind in plain)
        reason = str(error).partition("\n")[0]
        verdict = (
            f"Unknown: the model does not run in {name} ({reason}). "
            f"Fused differs from plain in {', in '.join(differences)}."
        )
        return Checked(None, verdict, {})
    errors = {
        kind: Error(_error(fused[kind], tensors), _error(plain[kind], tensors))
        for kind, tensors in exact.items()
    }
    return Checked(*judge(errors, eps, name), errors)


def judge(errors: dict[str, Error], eps: float, reference: str) -> tuple[bool | None, str]:
    usable = {kind: error for kind, error in errors.items() if error.plain < _TELLS_LITTLE}
    worse = [
        kind
        for kind, error in errors.items()
        if error.plain < math.inf and error.fused > _FACTOR * error.plain + _ROUNDINGS * eps
    ]
    if wrong := [kind for kind in worse if kind != "gradients" or errors[kind].fused > _KINK]:
        return False, (
            f"No: the fused model's {_listed(wrong)} are much further from {reference}'s than the "
            "plain model's. Leave this model unfused, and please report it."
        )
    if not usable:
        return None, (
            f"Unknown: the plain model itself is far from {reference}'s results. It may draw "
            "random numbers, overflow, or choose its outputs by a threshold."
        )
    verdict = f"Yes: against {reference}, the fused model is as accurate as the plain one."
    if worse:
        verdict = (
            f"Yes: against {reference}, the fused model is as accurate as the plain one, but for a "
            "small error in the gradients, as where a rounding takes a ReLU's input across zero."
        )
    if vague := [kind for kind in errors if kind not in usable]:
        verdict += (
            f" The {_listed(vague)} say little, since the plain model's are far off too. That is "
            "usual for a deep, untrained network in 16 bits."
        )
    return True, verdict


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _run(work: Work, name: str, dtype: torch.dtype | None = None) -> _Results:
    form = Form(work, name, dtype)
    for module in form.model.modules():
        if isinstance(module, _DROPOUTS):
            module.eval()
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_random_state(work.device))
        if dtype:  # Nothing else runs in this dtype, so cuDNN's search would be time lost.
            stack.enter_context(without_tf32())
            cudnn = torch.backends.cudnn
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = False
        outputs = form.step()
    results: _Results = {
        "outputs": [output.detach() for output in outputs if output.is_floating_point()],
        "gradients": [leaf.grad for leaf in form.leaves] if form.ran_backward else [],
        "running statistics": list(_running_statistics(form.model)),
    }
    return {kind: tensors for kind, tensors in results.items() if tensors or kind == "outputs"}


def _running_statistics(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        if module.training:
            buffers = module.named_buffers(recurse=False)
            yield from (each for name, each in buffers if name in ("running_mean", "running_var"))


def _error(found: list[Tensor | None], expected: list[Tensor | None]) -> float:
    """The worst tensor's relative error. Infinite if they cannot be compared."""
    if list(map(_shape, found)) != list(map(_shape, expected)):
        return math.inf
    pairs = zip(found, expected, strict=True)
    norms = [_norms(a, b) for a, b in pairs if a is not None and b is not None]
    largest = max((size for _, size in norms), default=0) or 1
    errors = (
        difference / (size if size > _NEGLIGIBLE * largest else largest)
        for difference, size in norms
    )
    return max((math.inf if math.isnan(error) else error for error in errors), default=0)


def _shape(tensor: Tensor | None) -> torch.Size | None:
    return None if tensor is None else tensor.shape


def _norms(found: Tensor, expected: Tensor) -> tuple[float, float]:
    """Of the difference, and of the values. An infinity is right where both have it."""
    found, expected = found.to_dense().double(), expected.to_dense().double()
    agree = (found == expected) | (found.isnan() & expected.isnan())
    difference = (found - expected).masked_fill_(agree, 0)
    return difference.norm().item(), expected.nan_to_num(0, 0, 0).norm().item()
