"""What Python does around the launches of a region, for a GPU that is only described."""

from unittest import mock

import pytest
import torch
from torch import nn

from fused_conv_bn._runtime import execute, operators
from fused_conv_bn.fusion._regions import running
from tests.regions import fused_anew
from tests.test_region_planning import described_gpu, images, layer  # noqa: F401 (a fixture)


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Sequential(*layer(), *layer()) for _ in range(3))
        for stage in self.stages:
            stage[0].stride = (2, 2)

    def forward(self, x):
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features


@pytest.mark.parametrize("all_fused", [True, False])
def test_a_region_is_gone_through_member_by_member_only_if_one_runs_alone(
    all_fused,
    described_gpu,  # noqa: F811
):
    model, cursor = fused_anew(Pyramid()), running.Cursor
    if not all_fused:
        model.stages[1][2].padding_mode = "reflect"
    with (
        mock.patch.object(cursor, "take", autospec=True, side_effect=cursor.take) as take,
        mock.patch("fused_conv_bn._runtime.dispatch.run", lambda call: images((8, 64, 4, 4))),
    ):
        features = model(images())
    assert [each.shape[2] for each in features] == [8, 4, 2]
    assert take.call_count == (0 if all_fused else 6)


@pytest.mark.parametrize("as_operator", [False, True])
def test_each_gradient_is_returned_for_the_argument_that_it_was_launched_for(
    as_operator,
    described_gpu,  # noqa: F811
):
    fused_anew(nn.Sequential(*(module for _ in range(4) for module in layer())))(
        images().requires_grad_()
    )
    (program,) = described_gpu
    if as_operator:
        program = operators._plan.__wrapped__(program.text, (), (), 0)

    def empty(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    def launch(program, which, tensors, *_):
        for index, tensor in zip(program.binary.gradients, tensors[2:], strict=True):
            tensor.fill_(index)

    with mock.patch.multiple(execute, empty=empty, _launch=launch):
        gradients = execute.backward(program, [], empty(*program.output), ())
    assert len(gradients) == 13
    for index, gradient in enumerate(gradients):
        layout = program.graph.values[program.graph.arguments[index]].gradient
        assert (gradient.shape, gradient.stride(), gradient.dtype) == layout
        assert (gradient == index).all()
    storages = {gradient.untyped_storage().data_ptr() for gradient in gradients}
    assert len(storages) == (13 if as_operator else 3)
