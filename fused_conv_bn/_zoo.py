"""For command lines: makes a model from its name, with random weights. Nothing is downloaded."""

import argparse
import importlib
import pkgutil
from typing import Any

from torch import nn

NAMES = "a torchvision or timm name, timm/NAME, ultralytics/NAME, or MODULE:FUNCTION that makes one"
VIDEO_FRAMES = 16


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, but got {text!r}")
    return int(text)


def _create(name: str) -> tuple[Any, tuple[int, ...]]:
    if ":" in name:
        return pkgutil.resolve_name(name)(), ()
    if name.startswith("ultralytics/"):
        tasks = importlib.import_module("ultralytics.nn.tasks")
        return tasks.DetectionModel(f"{name.removeprefix('ultralytics/')}.yaml", verbose=False), ()
    if not name.startswith("timm/"):
        zoo = importlib.import_module("torchvision.models")
        if name in zoo.list_models(zoo.detection):
            raise SystemExit(f"--model {name}: a detector needs targets, and is not supported")
        if name in zoo.list_models():
            has_backbone = name in zoo.list_models(zoo.segmentation)
            options = {"weights_backbone": None} if has_backbone else {}
            frames = (VIDEO_FRAMES,) if name in zoo.list_models(zoo.video) else ()
            return zoo.get_model(name, **options), frames
    timm = importlib.import_module("timm")
    if not timm.is_model(name.removeprefix("timm/")):
        raise SystemExit(f"--model {name}: neither torchvision nor timm has such a model")
    return timm.create_model(name.removeprefix("timm/")), ()


def create(name: str, size: int) -> tuple[nn.Module, tuple[int, ...]]:
    """The model, and the shape of one sample of its input."""
    try:
        model, frames = _create(name)
    except ImportError as error:
        raise SystemExit(f"--model {name} needs a package that is missing: {error}") from error
    return model, (3, *frames, size, size)
