"""What to tell a user whose torch, driver, GPU or installation the kernels cannot work with.

This module must load under any torch, and without the binary module.
"""

import contextlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator

import torch

OLDEST_TORCH = (2, 6)
OLDEST_GPU = (8, 0)
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # By the major version of the build's CUDA runtime.


def warn(reason: str) -> None:
    warnings.warn(f"fused_conv_bn uses plain PyTorch: {reason}", stacklevel=1)


def torch_obstacle() -> str | None:
    if tuple(map(int, torch.__version__.split(".")[:2])) >= OLDEST_TORCH:
        return None
    oldest = ".".join(map(str, OLDEST_TORCH))
    return (
        f"torch {torch.__version__} is older than {oldest}. "
        f"Upgrade it with `pip install 'torch>={oldest}'`."
    )


def device_obstacle(index: int, build: str, error: str) -> str:
    """Why a GPU refused the build, and the remedy. `error` has the CUDA runtime's name for it."""
    name = torch.cuda.get_device_name(index)
    major, minor = torch.cuda.get_device_capability(index)
    if (major, minor) < OLDEST_GPU:
        return (
            f"{name} has compute capability {major}.{minor}. "
            f"The kernels need a GPU of {OLDEST_GPU[0]}.{OLDEST_GPU[1]} or later."
        )
    if "cudaErrorInsufficientDriver" in error:
        cuda = build.removeprefix("CUDA ").split(".")[0]
        remedy = "Update the NVIDIA driver"
        if cuda in _OLDEST_DRIVERS:
            remedy += f" to {_OLDEST_DRIVERS[cuda]} or later"
        if cuda != "12":
            remedy += ", or install a release wheel, which is built with CUDA 12.8"
    elif "cudaErrorNoKernelImageForDevice" in error or "cudaErrorInvalidDeviceFunction" in error:
        remedy = f"Build the package again with TORCH_CUDA_ARCH_LIST={major}.{minor}"
    elif "Ptx" in error or "Jit" in error:  # The driver could not compile the PTX.
        remedy = (
            "Update the NVIDIA driver, "
            f"or build the package again with TORCH_CUDA_ARCH_LIST={major}.{minor}"
        )
    else:
        remedy = "Check the GPU and its driver with nvidia-smi"
    return f"this build ({build}) cannot run on {name} ({error}). {remedy}."


@contextlib.contextmanager
def checked_import() -> Iterator[None]:
    """Surrounds the package's imports, which an old torch may or may not get through."""
    if importlib.util.find_spec("fused_conv_bn._C") is None:
        raise ImportError(
            f"{os.path.dirname(__file__)} has no binary module for Python "
            f"{sys.version_info.major}.{sys.version_info.minor}. If this is a checkout, run "
            "`make build` in it and use .venv/bin/python, or run `pip install .` and then start "
            "Python in another directory. Otherwise install the package again."
        )
    obstacle = torch_obstacle()
    try:
        yield
    except Exception as error:
        if obstacle:
            raise ImportError(f"fused_conv_bn cannot be imported: {obstacle}") from error
        raise
    if obstacle:
        warn(obstacle)
