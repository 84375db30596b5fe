"""The manual: its examples run, on the GPU where there is one, and its links lead somewhere."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import models
from tests.torchrun import torchrun

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
RECIPES = "docs/recipes.md"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)

# Follows a script. It skips the interpreter's shutdown, in which gloo's threads may abort.
FINISH = """
import os
print(f"finished on {device}", flush=True)
os._exit(0)
"""


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return [code for label, code in FENCED.findall(text) if label == language]


def is_script(code):
    """A script stands alone, and opens with its command. Other examples continue one another."""
    return code.startswith("# torchrun")


def examples(page):
    return [code for code in blocks(page, "python") if not is_script(code)]


CHECK_RECIPE = """
import sys
from tests.models import fused_layers

with fused_layers() as layers:
    exec(sys.argv[1], {"__name__": "__main__"})
assert layers, "no fused layer ran"
"""


@models.devices
@pytest.mark.parametrize("library", ["timm", "accelerate", "lightning"])
def test_a_recipe_trains_through_fused_layers(library, device, tmp_path):
    """Each has a process, since these libraries keep global state."""
    if device != DEVICE:
        pytest.skip("the recipe picks the device")
    models.package(library)
    (code,) = (each for each in examples(RECIPES) if re.search(rf"(import|from) {library}", each))
    script = [sys.executable, "-c", CHECK_RECIPE, code]
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    subprocess.run(script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page != RECIPES])
def test_a_pages_examples_run_in_their_order(page, monkeypatch):
    torch.compiler.reset()
    if DEVICE == "cpu":  # There Inductor would only compile C++ for PyTorch's own operators.
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    namespace = {}
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"<example {number} of {page}>", "exec"), namespace)
    devices = {value.device.type for value in namespace.values() if torch.is_tensor(value)}
    assert namespace["device"] == DEVICE and devices <= {DEVICE}


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=page)
        for page in PAGES
        for code in filter(is_script, blocks(page, "python"))
    ],
)
def test_a_script_runs_under_torchrun(code, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(code + FINISH, encoding="utf-8")
    ranks = min(torch.cuda.device_count(), 2) or 2  # NCCL needs a GPU for each.
    assert torchrun(ranks, script).count(f"finished on {DEVICE}") == ranks


def test_the_report_is_shown_as_it_prints(capsys):
    exec(examples("docs/models.md")[0], {})
    assert capsys.readouterr().out == blocks("docs/models.md", "text")[0]


def prose(path):
    return FENCED.sub("", path.read_text(encoding="utf-8"))


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_resolve(page):
    source = ROOT / page
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(source)):
        file, _, anchor = link.partition("#")
        target = source.parent / file if file else source
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
