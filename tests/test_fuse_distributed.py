"""Fused models in real processes under torchrun. On a GPU the ranks share it, over gloo."""

from tests.models import devices
from tests.torchrun import torchrun


@devices
def test_ddp_fsdp2_and_sync_batch_norm(device):
    assert torchrun(3, "-m", "tests.ranks", device).count("passed") == 3
