"""The caller's model and inputs, and copies of them that can be run."""

import contextlib
import copy
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fused_conv_bn import _checks, functional, fusion
from fused_conv_bn._torch_compat import tree_leaves, tree_map_only


class Work:
    """What the caller asked for. It is never run itself."""

    def __init__(self, model: Any, args: Any, kwargs: Any, loss: Any) -> None:
        expectations: tuple[tuple[str, Any, bool, str], ...] = (
            ("model", model, isinstance(model, nn.Module), "an nn.Module"),
            ("args", args, isinstance(args, tuple), "a tuple, such as (images,)"),
            ("kwargs", kwargs, kwargs is None or isinstance(kwargs, Mapping), "a dict or None"),
            ("loss", loss, loss is None or callable(loss), "a function or None"),
        )
        for name, value, fits, expected in expectations:
            if not fits:
                raise TypeError(f"{name} must be {expected}, but got {type(value).__name__}")
        self.model: nn.Module = model
        self.inputs: tuple[tuple[Any, ...], dict[str, Any]] = args, dict(kwargs or {})
        self.loss: Callable[[Any], Tensor] | None = loss

        tensors = [*model.parameters(), *model.buffers(), *tensors_in(self.inputs)]
        devices = {tensor.device for tensor in tensors} - {torch.device("cpu")}
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            found = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"model and args must be on the CPU or one CUDA GPU, but use {found}")
        self.device = next(iter(devices), torch.device("cpu"))
        dtypes = (tensor.dtype for tensor in tensors if tensor.is_floating_point())
        self.dtype = next(dtypes, torch.float32)  # The weights'.
        self.autocast = _checks.autocast_dtype(self.device.type)

    @contextlib.contextmanager
    def keeping_gradients(self) -> Iterator[None]:
        """``loss`` may read the caller's own parameters, as a penalty on the weights does."""
        with contextlib.ExitStack() as stack:
            for parameter in self.model.parameters():
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            yield

    def describe(self, with_backward: bool) -> str:
        mode = "training" if self.model.training else "eval"
        passes = "forward and backward" if with_backward else "forward"
        precision = f"{self.autocast} autocast" if self.autocast else str(self.dtype)
        place = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "the CPU"
        return (
            f"{type(self.model).__name__} in {mode} mode, {passes}, "
            f"{precision.removeprefix('torch.')}, on {place}"
        )


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield


class Form:
    """A copy of the model and its inputs: "plain", "fused" or "compiled".

    With a ``dtype``, it computes in that one, without autocast.
    """

    def __init__(self, work: Work, name: str, dtype: torch.dtype | None = None) -> None:
        self.work, self._name, self._dtype = work, name, dtype
        try:
            self.model = fusion.unfuse(copy.deepcopy(work.model))
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise TypeError(f"model must allow copy.deepcopy, which raised: {error}") from error
        if dtype is not None:
            self.model.to(dtype)
        if name == "fused":
            fusion._fuse(self.model)
        self._call: Any = torch.compile(self.model) if name == "compiled" else self.model
        self._inputs = tree_map_only(Tensor, self._copied, work.inputs)
        tensors = (*self.model.parameters(), *tensors_in(self._inputs))
        self.leaves = [tensor for tensor in tensors if tensor.requires_grad]
        self.ran_backward = False
        self._gradients: dict[tuple[int, torch.Size], Tensor] = {}

    def _copied(self, input: Tensor) -> Tensor:
        dtype = self._dtype if input.is_floating_point() else None
        return input.detach().to(dtype=dtype, copy=True).requires_grad_(input.requires_grad)

    def step(self) -> list[Tensor]:
        """Returns the output's tensors, and then any loss. Gradients are left in ``leaves``."""
        for leaf in self.leaves:
            leaf.grad = None
        with contextlib.ExitStack() as stack:
            if self._name != "fused":  # For a model's own ConvBatchNorm2d.
                stack.enter_context(functional.use_route("reference"))
            without_autocast = torch.autocast(self.work.device.type, enabled=False)
            with without_autocast if self._dtype else contextlib.nullcontext():
                results = self._forward()
            # Training leaves autocast before backward, and then casts the weights anew.
            torch.clear_autocast_cache()
            if self.model.training and torch.is_grad_enabled():
                with without_autocast:
                    self._backward(results)
        return results

    def _forward(self) -> list[Tensor]:
        args, kwargs = tree_map_only(Tensor, lambda same: same, self._inputs)  # In new lists.
        output = self._call(*args, **kwargs)
        results = tensors_in(output)
        if self.work.loss is not None:
            if self._dtype is not None:  # The loss's targets are in the model's dtype.
                output = tree_map_only(Tensor, self._as_the_models, output)
            loss: Any = self.work.loss(output)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"size {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
                raise ValueError(f"loss must return a tensor with one element, but gave {found}")
            results.append(loss)
        if not results:
            raise ValueError(
                f"the model returns a {type(output).__name__} in which no tensor was found. "
                "Pass loss, a function from that to one number."
            )
        return results

    def _as_the_models(self, output: Tensor) -> Tensor:
        return output.to(self.work.dtype) if output.dtype == self._dtype else output

    def _backward(self, results: list[Tensor]) -> None:
        roots = [each for each in results[-1 if self.work.loss else 0 :] if each.requires_grad]
        if roots:
            gradients = (
                None if self.work.loss else list(map(self._gradient, itertools.count(), roots))
            )
            torch.autograd.backward(roots, gradients)
            self.ran_backward = True

    def _gradient(self, index: int, output: Tensor) -> Tensor:
        """Random, since a sum has no gradient before a BatchNorm. All forms get the same."""
        key = index, output.shape
        if key not in self._gradients:
            generator = torch.Generator(output.device).manual_seed(index)
            noise = torch.randn(
                output.shape, generator=generator, device=output.device, dtype=torch.float32
            )
            self._gradients[key] = torch.empty_like(output).copy_(noise / output.numel() ** 0.5)
        return self._gradients[key]
