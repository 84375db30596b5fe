"""Starts real processes under torchrun, which meet on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path


def torchrun(ranks, *arguments):
    """Returns the ranks' output."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    root = Path(__file__).parents[1]
    # A script, unlike a module, would not find a package that was built in place.
    path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    interfaces = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*launcher, *rendezvous, *arguments],
        capture_output=True,
        text=True,
        cwd=root,
        env={**os.environ, **interfaces, "PYTHONPATH": path},
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
