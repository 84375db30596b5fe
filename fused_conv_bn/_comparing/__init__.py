"""Runs copies of a model, plain and fused, and says what changed.

``forms`` makes the copies and their steps. ``accuracy``, ``timing``, ``breakdown`` and ``advice``
each answer one question, and ``result`` holds and prints the answers.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from fused_conv_bn._comparing import accuracy, advice, breakdown, timing
from fused_conv_bn._comparing.forms import Form, Work, keeping_random_state
from fused_conv_bn._comparing.progress import Progress
from fused_conv_bn._comparing.result import Comparison


def compare(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    compile: bool = False,
) -> Comparison:
    """Checks and times ``model(*args, **kwargs)``, plain and fused, and returns a printable result.

    It runs copies, in the model's mode and under the caller's autocast and grad mode, with backward
    in training. The model, its gradients, the inputs and the random state stay as they were.

    Args:
        loss: turns the model's output into one number. Without it, each output gets a random
            gradient.
        compile: also time ``torch.compile``, which can take minutes.

    Example:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        >>> compare(model, (torch.randn(8, 3, 32, 32),)).is_right
        True
    """
    work = Work(model, args, kwargs, loss)
    if not isinstance(compile, bool):
        raise TypeError(f"compile must be a bool, but got {type(compile).__name__}")
    with Progress() as progress, keeping_random_state(work.device), work.keeping_gradients():
        progress.begin("checking the results")
        checked = accuracy.check(work)

        forms, peaks = {}, {}
        for name in ("plain", "fused", "compiled")[: 2 + compile]:
            progress.begin(f"warming up the {name} model")
            forms[name], peaks[name] = _warmed_up(work, name)
        progress.begin("timing")
        times = timing.median_times({name: form.step for name, form in forms.items()}, work.device)

        progress.begin("profiling")  # Last, since launches stay slower after the profiler has run.
        speeds = timing.speeds(forms, times, peaks)
        layers, outside = breakdown.profile(forms["fused"])
        return Comparison(
            setting=work.describe(forms["fused"].ran_backward),
            **checked._asdict(),
            speeds=speeds,
            layers=layers,
            outside=outside,
            advice=list(advice.advise(forms["fused"], speeds, layers)),
        )


def _warmed_up(work: Work, name: str) -> tuple[Form, int | None]:
    """With its peak memory, which leaves out what the process held before."""
    if work.device.type != "cuda":
        form = Form(work, name)
        form.step()
        return form, None
    before = timing.memory_in_use(work.device)
    form = Form(work, name)
    for _ in range(timing.WARM_UP_CALLS):
        form.step()
    return form, timing.peak_memory(form.step, work.device) - before
