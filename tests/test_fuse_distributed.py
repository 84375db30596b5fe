"""Fused models in real processes under torchrun. On a GPU the ranks share it, over gloo."""

import os
import subprocess
import sys
from pathlib import Path

from tests.models import devices


def torchrun(ranks, *arguments):
    """Returns the ranks' output."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*launcher, *rendezvous, "-m", *arguments],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[1],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@devices
def test_ddp_fsdp2_and_sync_batch_norm(device):
    assert torchrun(3, "tests.ranks", device).count("passed") == 3
