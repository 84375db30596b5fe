"""Real weights on real photographs."""

import pytest
import torch

example = pytest.importorskip("examples.pretrained_stem")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_resnet50s_stem_is_as_close_to_float64_as_pytorchs(device, layout):
    try:
        stem = example.load_stem()
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    images = example.load_photographs().to(device).contiguous(memory_format=layout)
    routes = {"reference"} if device == "cpu" else {"folded", "recomputed", "stored"}
    for result in example.compare(stem.to(device), images):
        assert result.route in routes
        assert result.our_error <= 2 * result.pytorch_error + 2**-22
        assert result.running_var_error < 1e-6
