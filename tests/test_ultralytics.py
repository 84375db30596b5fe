"""Ultralytics' own trainer, with its moving average and checkpoints, and the manual's callback."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PAIRS = 81  # In YOLO11n.


def test_fused_training_has_the_plain_losses_and_checkpoints(tmp_path):
    if importlib.util.find_spec("ultralytics") is None:
        pytest.skip("needs ultralytics: it is not installed")
    settings = tmp_path / "settings/Ultralytics"
    settings.mkdir(parents=True)
    (settings / "Arial.ttf").touch()  # Or it would be downloaded.
    offline = {
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "0",
        "YOLO_CONFIG_DIR": str(settings.parent),
    }
    command = [sys.executable, "-m", "tests.yolo_training", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | offline, check=True)

    plain, fused, folded = json.loads((tmp_path / "runs.json").read_text()).values()
    after_a_step, after_an_epoch, after_validation = fused["layers"]
    assert after_a_step == PAIRS and after_validation - after_an_epoch >= PAIRS
    assert len(fused["losses"]) == 4 and fused["losses"] == pytest.approx(plain["losses"], rel=5e-3)
    assert fused["sums"] == pytest.approx(plain["sums"], rel=1e-2, abs=1e-2)
    assert b"fused_conv_bn" not in (tmp_path / "fused/weights/last.pt").read_bytes()

    *still_fused, unpickled = folded
    assert all(each["error"] < 1e-2 for each in folded) and unpickled["regions"] == 0
    assert all(10 <= each["regions"] <= 40 for each in still_fused)
    assert not torch.cuda.is_available() or all(each["layers"] >= PAIRS for each in still_fused)
