"""The benchmarks' command, and the plots that are drawn from its JSON."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.models import package

ROOT = Path(__file__).parents[1]


def run(module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_manuals_plots_show_its_results(tmp_path):
    package("matplotlib"), package("tqdm")
    results = ROOT / "docs/results.json"
    result = run("benchmarks.plots", results, tmp_path)
    assert result.returncode == 0, result.stderr
    rows = [row for row in json.loads(results.read_text())["models"]["models"] if row["compile"]]
    times = {f"{row[form]:.1f}" for row in rows for form in ("ours", "eager", "compile")}
    for folder in (tmp_path, ROOT / "docs/images"):
        assert times <= set(re.findall(r">([^<>]+)</text>", (folder / "models.svg").read_text()))
        assert "fuse(model)" in (folder / "batches.svg").read_text()


@pytest.mark.parametrize("text", ["", "[]", '{"machine": {"card": "", "torch": ""}}'])
def test_other_files_are_refused_in_a_sentence(text, tmp_path):
    package("matplotlib"), package("tqdm")
    (tmp_path / "other.json").write_text(text)
    result = run("benchmarks.plots", tmp_path / "other.json", tmp_path)
    assert result.returncode == 2 and "other.json" in result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_benchmarks_say_so():
    package("tqdm")
    result = run("benchmarks", "host")
    assert result.returncode == 1 and "need a CUDA GPU" in result.stderr


@pytest.mark.gpu
def test_a_model_is_timed_into_json_with_card_and_versions(tmp_path):
    package("torchvision"), package("tqdm")
    options = "--model resnet18 --case infer --batch 2 --size 32 --no-compile --kernels".split()
    result = run("benchmarks", "models", *options, "--json", tmp_path / "results.json")
    assert result.returncode == 0, result.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["machine"]["card"] == torch.cuda.get_device_name()
    assert results["machine"]["torch"] == torch.__version__
    (row,), kernels = results["models"].values()
    assert row["ours"] > 0 and row["eager"] > 0 and row["compile"] is None
    assert any("fcb::" in kernel["kernel"] for kernel in kernels)
