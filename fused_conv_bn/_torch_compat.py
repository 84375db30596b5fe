"""All that the package needs of torch beyond its public names, and all that depends on its release.

Where a name is only an alias, torch.compile knows it as it knows the original. The tables inside an
``nn.Module`` are read where they are needed, since a call for each would cost too much.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Before 2.8 the compiler cannot trace every guard, nor be told from a strict torch.export.
COMPILER_REACHES_KERNELS = torch.__version__ >= "2.8"

# Where PyTorch's operators are defined, apart from torch._C and its submodules.
OPERATOR_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._jit_internal")

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_cudnn_enabled = torch._C._get_cudnn_enabled
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
has_storage = torch._C._has_storage
is_profiler_enabled = torch._C._autograd._profiler_enabled
# Unlike record_function's, its range owns the kernels that are launched in it, as an operator does.
profiler_range = torch._C._profiler._RecordFunctionFast
keep_gpu_busy = torch.cuda._sleep  # For so many cycles.
increment_versions = torch._C._increment_version
_get_fp32_precision = getattr(torch._C, "_get_fp32_precision_getter", None)
jit_tracing_state = getattr(torch._C, "_get_tracing_state", lambda: None)  # It is going away.

# These skip the checks of torch.cuda's functions. A CPU-only torch has neither.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)


def _dispatched_empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _dispatched_carve(
    whole: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Tensor:
    return whole.new_empty(0).set_(
        whole.untyped_storage(), whole.storage_offset() + offset, shape, strides
    )


# Allocates on the current GPU. Inductor's function skips the dispatcher and keeps the GIL.
empty_on_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = getattr(
    torch._C._dynamo.guards, "_empty_strided_cuda", _dispatched_empty
)
# A tensor in another's memory, so many elements on. Being no view, it has a version of its own.
carve: Callable[[Tensor, tuple[int, ...], tuple[int, ...], int], Tensor] = getattr(
    torch._C._dynamo.guards, "_reinterpret_tensor", _dispatched_carve
)
# Compares tensors' types, sizes, strides, dtypes, devices and flags in C++, ten times as fast as
# reading them in Python. Nothing but speed depends on it.
TensorGuards = getattr(torch._C._dynamo.guards, "TensorGuards", None)


def allows_tf32_convolutions() -> bool:
    """Once the newer switch has been set, reading the older one may raise."""
    if _get_fp32_precision is None:
        return torch._C._get_cudnn_allow_tf32()
    return bool(_get_fp32_precision("cuda", "conv") == "tf32")


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """In convolutions. The older switch would also set that of recurrent layers."""
    cudnn: Any = torch.backends.cudnn
    newer = _get_fp32_precision and (cudnn.conv, "fp32_precision", "tf32", "ieee")
    owner, name, on, off = newer or (cudnn, "allow_tf32", True, False)
    with contextlib.ExitStack() as stack:
        if allows_tf32_convolutions():
            setattr(owner, name, off)
            stack.callback(setattr, owner, name, on)
        yield


def cudnn_switches() -> tuple[bool, bool, bool, bool]:
    """The members of CudnnSettings, in csrc/conv/cudnn/convolution.h."""
    deterministic = torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()
    return (
        is_cudnn_enabled(),
        torch._C._get_cudnn_benchmark(),
        deterministic,
        allows_tf32_convolutions(),
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` only adds the handling of torch.func, and a quarter of a call's time."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_recomputing() -> bool:
    """For a checkpoint that is not reentrant, which collects what is saved through hooks."""
    top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)
    return is_in_backward() and torch.is_grad_enabled() and top_hooks(True) is not None


def is_function_mode_active() -> bool:
    """Other than that of ``torch.device``, which only says where new tensors go."""
    count = count_function_modes()
    return count > 0 and any(
        type(torch._C._get_function_stack_at(index)) is not DeviceContext for index in range(count)
    )


# Where each table of global hooks is, for lookups that stand in for the function below.
GLOBAL_HOOKS = [
    (vars(torch_module), f"_global_{when}_hooks")
    for when in ("forward", "forward_pre", "backward", "backward_pre")
]


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


@contextlib.contextmanager
def without_modes_or_transforms() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), temporarily_clear_interpreter_stack():
        yield


def is_exporting() -> bool:
    """Where torch has the flag, its is_exporting() may be true under torch.compile as well."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return bool(torch.compiler._is_exporting_flag)
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


def run_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """The compiler calls it and does not trace it. ``torch.compiler.assume_constant_result`` sets
    the same mark, after importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# The rest is for while the compiler runs. Importing its modules earlier would take seconds.


def surely(condition: bool) -> bool:
    """Under the compiler a size may depend on the data, and then a condition on it is false."""
    if torch.compiler.is_compiling() and COMPILER_REACHES_KERNELS:
        return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)
    return condition


def surely_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    if not torch.compiler.is_compiling():
        return first == second
    return len(first) == len(second) and all(
        surely(one == other) for one, other in zip(first, second, strict=True)
    )


def has_sizes_from_data(tensor: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    return has_free_unbacked_symbols(tensor)


def example_sizes(shape: Sequence[Any]) -> tuple[int, ...]:
    """The sizes of the call that is being traced. Reading them does not tie the graph to them."""
    return tuple(size if isinstance(size, int) else int(size.node.hint) for size in shape)


def may_be_recomputed() -> bool:
    """Whether the compiler may repeat in backward the call that it is tracing."""
    from torch._functorch import config

    # Depending on the release, a checkpoint tags the nodes in it or sets its hooks.
    is_tagged = "recompute" in torch.fx.traceback.get_current_meta()
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    is_possible = is_tagged or has_hooks or config.activation_memory_budget < 1
    return is_possible and torch.is_grad_enabled()
