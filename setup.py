"""Compiles csrc/ into fused_conv_bn._C. The module includes and links nothing of torch."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import zlib
from pathlib import Path

import pybind11
import torch
from setuptools import setup
from torch.utils import cpp_extension

CSRC = Path("csrc")
FALLBACK_ARCHITECTURES = "8.0+PTX 9.0"


def installed(distribution: str, path: str) -> Path:
    return Path(str(importlib.metadata.distribution(distribution).locate_file(path)))


def cuda_home() -> Path:
    """CUDA_HOME, or the compiler among the build requirements, or the one on the path."""
    if "CUDA_HOME" in os.environ:
        return Path(os.environ["CUDA_HOME"])
    try:
        return installed("nvidia-cuda-nvcc", "nvidia/cu13")
    except importlib.metadata.PackageNotFoundError:
        if not shutil.which("nvcc"):
            raise SystemExit("No CUDA compiler: set CUDA_HOME, or put nvcc on the path.") from None
    # It may be a wrapper script, so ask it where it lives.
    steps = subprocess.run(["nvcc", "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
    return Path(re.findall(r"^#\$ TOP=(.*)$", steps.stderr, re.MULTILINE)[0]).resolve()


def architecture_flags() -> list[str]:
    """For TORCH_CUDA_ARCH_LIST, or the GPUs present. Before 8.0, the package uses plain PyTorch."""
    present = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    default = " ".join(f"{major}.{minor}" for major, minor in present if major >= 8)
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST") or default or FALLBACK_ARCHITECTURES
    flags = set()
    for entry in wanted.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST takes entries like 8.6 or 9.0+PTX, not {entry}")
        number = match[1] + match[2]
        if int(number) < 80:
            continue
        target = "90a" if number == "90" else number  # wgmma exists in sm_90a alone.
        flags.add(f"-gencode=arch=compute_{target},code=sm_{target}")
        if match[3]:
            flags.add(f"-gencode=arch=compute_{number},code=compute_{number}")
    if not flags:
        raise SystemExit(f"TORCH_CUDA_ARCH_LIST must have 8.0 or later, but is {wanted!r}")
    return sorted(flags)


home = cuda_home()
cpp_extension.CUDA_HOME = str(home)
# The module has its own CUDA runtime, so the compiler's version need not be torch's.
cpp_extension._check_cuda_version = lambda *_: None  # type: ignore[assignment]

# BuildExtension turns these conversions off for the sake of torch's headers.
CONVERSIONS = ["HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS"]
headers = sorted(path for path in CSRC.rglob("*") if path.suffix in (".h", ".cuh"))
# Under a CPU-only torch, ninja does not learn nvcc's headers. A changed flag makes it recompile.
checksum = zlib.crc32(b"".join(path.read_bytes() for path in headers))
extension = cpp_extension.CUDAExtension(
    "fused_conv_bn._C",
    sources=sorted(str(path) for path in CSRC.iterdir() if path.suffix in (".cu", ".cpp")),
    depends=[str(path) for path in headers],
    extra_compile_args={
        "cxx": ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden"],
        "nvcc": [
            "-std=c++17",
            "-O3",
            "-DNDEBUG",  # An assert in CuTe is a call, around which ptxas serialises wgmma.
            f"-DFCB_HEADERS={checksum}",
            "-Xcompiler=-fvisibility=hidden",
            *(f"-U__CUDA_NO_{name}__" for name in CONVERSIONS),
            *architecture_flags(),
        ],
    },
    extra_link_args=["-Wl,--exclude-libs,ALL"],
)
extension.include_dirs = [
    str(CSRC.resolve()),
    pybind11.get_include(),
    str(installed("nvidia-cutlass", "cutlass_library/source/include")),
]
extension.library_dirs = [str(home / "lib64"), str(home / "lib")]
extension.libraries = ["cudart_static", "dl", "rt", "pthread"]

setup(ext_modules=[extension], cmdclass={"build_ext": cpp_extension.BuildExtension})
