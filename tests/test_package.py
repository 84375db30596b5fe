"""The package as a user meets it: its surface, its binary and its demo."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fused_conv_bn
from fused_conv_bn import _C

ROOT = Path(__file__).parents[1]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)


def test_the_public_names():
    public = {name for name in vars(fused_conv_bn) if not name.startswith("_")}
    assert public == {*fused_conv_bn.__all__, "functional", "fusion", "modules"}


def test_the_binary_loads_without_torch():
    result = python(
        "-c",
        "import importlib.util as util\n"
        f"spec = util.spec_from_file_location('_C', {_C.__file__!r})\n"
        "spec.loader.exec_module(module := util.module_from_spec(spec))\n"
        "print(module.describe_build(), 'libtorch' in open('/proc/self/maps').read())",
    )
    build = r"CUDA \d+\.\d for( sm_\d+a?)+( compute_\d+)*"
    assert re.fullmatch(build + " False\n", result.stdout), result.stderr


def test_an_exception_leaves_the_systems_cpp_runtime_as_it_was():
    uncaught_exceptions = ctypes.CDLL("libstdc++.so.6")._ZSt19uncaught_exceptionsv
    with pytest.raises(RuntimeError):
        _C.inspect_device(9999)
    assert uncaught_exceptions() == 0


def test_the_package_ships_its_types():
    names = {path.name for path in Path(fused_conv_bn.__file__).parent.iterdir()}
    assert {"py.typed", "_C.pyi"} <= names


def test_demo():
    result = python("-m", "fused_conv_bn", "--input", "16", "3", "40", "40", "--channels", "16")
    assert result.returncode == 0, result.stderr
    routes = re.findall(r"route  (\w+)", result.stdout)
    if torch.cuda.is_available():
        assert routes == ["recomputed", "folded"]
    else:
        assert routes == ["reference"] * 2 and "No GPU" in result.stdout
    assert max(map(float, re.findall(r"error  (\S+)", result.stdout))) < 1e-4


def test_demo_explains_a_bad_shape():
    result = python("-m", "fused_conv_bn", "--input", "2", "3", "2", "2")
    assert result.returncode == 2
    assert "too small" in result.stderr and "Traceback" not in result.stderr
