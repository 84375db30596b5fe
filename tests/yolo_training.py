"""Trains YOLO11n on generated rectangles, plain and then fused, and writes down what happened.

It runs as a process of its own, since importing Ultralytics changes threads and torch's functions.
"""

import contextlib
import copy
import json
import pickle
import random
import sys
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from ultralytics import YOLO

import fused_conv_bn
from tests.models import fused_layers, regions_begun
from tests.test_docs import examples

SIZE = 96


def write_data(folder):
    draw = random.Random(0)
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for index in range(16):
        kind, width, height = index % 2, draw.randint(24, 48), draw.randint(24, 48)
        left, top = draw.randint(0, SIZE - width), draw.randint(0, SIZE - height)
        image = Image.frombytes("RGB", (SIZE, SIZE), draw.randbytes(3 * SIZE * SIZE))
        ImageDraw.Draw(image).rectangle(
            (left, top, left + width, top + height), ("red", "blue")[kind]
        )
        image.save(folder / f"images/{index}.png")
        box = [each / SIZE for each in (left + width / 2, top + height / 2, width, height)]
        (folder / f"labels/{index}.txt").write_text(" ".join(map(str, [kind, *box])))
    data = {"path": str(folder), "train": "images", "val": "images", "names": ["red", "blue"]}
    (folder / "data.yaml").write_text(json.dumps(data))


def train(folder, name, callback=None):
    torch.manual_seed(0)
    yolo, losses, counts = YOLO("yolo11n.yaml"), [], {}
    with fused_layers() if callback else contextlib.nullcontext([]) as layers:

        def count(trainer, event):
            counts.setdefault(event, sum(layer.startswith("conv norm") for layer in layers))

        if callback:
            yolo.add_callback("on_train_start", callback)
        yolo.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))
        for event in ("on_train_batch_end", "on_train_epoch_end", "on_fit_epoch_end"):
            yolo.add_callback(event, lambda trainer, event=event: count(trainer, event))
        yolo.train(
            data=folder / "data.yaml", epochs=2, imgsz=SIZE, batch=8, nbs=8, workers=0, amp=False,
            optimizer="SGD", lr0=1e-4, warmup_epochs=0, plots=False, project=folder, name=name,
        )  # fmt: skip
    return {"losses": losses, "layers": list(counts.values())}


@torch.no_grad()
def serve_folded(weights):
    """As `predict` does, with `fuse` before and after the folding. Then a copy and a pickle."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain, early, late = (YOLO(weights).model.float().to(device).eval() for _ in range(3))
    fused_conv_bn.fuse(early)
    for model in (plain, early, late):
        model.fuse(verbose=False)
    fused_conv_bn.fuse(late)
    images, results = torch.rand(2, 3, SIZE, SIZE, device=device), []
    for model in (early, late, copy.deepcopy(late), pickle.loads(pickle.dumps(late))):
        regions = regions_begun(model, images)
        with fused_layers(every=True) as layers:
            error = (model(images)[0] - plain(images)[0]).abs().max().item()
        results.append({"error": error, "regions": regions, "layers": len(layers)})
    return results


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    folder, manual = Path(sys.argv[1]), {"fused_conv_bn": fused_conv_bn}
    exec(next(code for code in examples("docs/recipes.md") if "def fuse_trainer" in code), manual)
    write_data(folder)
    runs = {
        "plain": train(folder, "plain"),
        "fused": train(folder, "fused", manual["fuse_trainer"]),
    }
    for name, run in runs.items():
        model = YOLO(folder / name / "weights/last.pt").model
        run["sums"] = [tensor.double().abs().sum().item() for tensor in model.state_dict().values()]
    runs["folded"] = serve_folded(folder / "fused/weights/last.pt")
    (folder / "runs.json").write_text(json.dumps(runs))
