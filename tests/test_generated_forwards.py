"""When a block's forward is written, and that its lookups do what its guards say."""

import operator
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_conv_bn.fusion import _codegen, _tabulating
from fused_conv_bn.fusion._tracer.guards import MISS, Guards
from tests import models
from tests.models import assert_same_step, images, twins

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def tabulated():
    """Counts the forwards that are written. None is left from an earlier test."""
    torch.compiler.reset()
    _codegen._variants.clear()
    with mock.patch.object(_tabulating, "tabulated", wraps=_tabulating.tabulated) as counting:
        yield counting


def test_only_a_block_that_is_called_gets_its_forward_written(tabulated):
    fused, plain = twins(models.ResNet())
    assert tabulated.call_count == 0
    for _ in range(2):
        assert len(assert_same_step(fused, plain)) == models.ResNet.LAYERS
    assert tabulated.call_count == 1
    assert len(assert_same_step(fused.blocks[1], plain.blocks[1])) == 2
    assert tabulated.call_count == 2


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it may trace the plain forward instead")
@pytest.mark.parametrize("ran_eagerly", [False, True])
def test_the_compiler_gets_an_inner_blocks_forward_and_keeps_its_graph(tabulated, ran_eagerly):
    fused, plain = (model.blocks[1] for model in twins(models.ResNet().eval()))
    input, backend = images(), mock.Mock(side_effect=lambda graph, _: graph)
    if ran_eagerly:
        fused(input)
    compiled = torch.compile(fused, fullgraph=True, backend=lambda *given: backend(*given))
    for model in (compiled, fused, compiled):
        torch.testing.assert_close(model(input), plain(input))
    assert tabulated.call_count == 1 + ran_eagerly and backend.call_count == 1


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it may trace the plain forward instead")
def test_a_graph_break_never_shows_the_compiler_the_lookups(tabulated):
    def forward(self, x):
        y = F.dropout(self.act(self.bn(self.conv(x))), 0.0, self.training)
        return self.unseen(y).sin()

    fused, plain = twins(models.block(forward, unseen=torch.compiler.disable(nn.Tanh())))
    compiled, input = torch.compile(fused, backend="eager"), images()
    for training in (False, True, False, True):
        torch.testing.assert_close(compiled.train(training)(input), plain.train(training)(input))
    assert {call.args[-1] for call in tabulated.call_args_list} == {True}  # `is_traceable`.


TEXTS = ["a", "b", "a or b", "a', 'b", "a, b", "a is not b", "a.b", "a[0]", "a)", "\\", "a\nb", '"']


def holds_for(add_guard):
    """Whether that one guard holds for a `table`."""
    guards = Guards()
    guards.define("table", "module.table")
    add_guard(guards)
    variant = _codegen.generate(guards, [], [])
    return lambda table: variant(SimpleNamespace(table=table), (), {}) is not MISS


@pytest.mark.parametrize("key", TEXTS)
@pytest.mark.parametrize("form", ["table.get({!r}, MISS)", "table[{!r}]"])
def test_a_guard_on_a_value_means_the_same_whatever_its_strings_hold(form, key):
    values = [*TEXTS, 1, -1, 1.0, True, None, ("a", "b")]
    for expected in values:
        holds = holds_for(operator.methodcaller("equal", form.format(key), expected))
        assert [holds({key: value}) for value in values] == [v is expected for v in values]


@pytest.mark.parametrize("key", TEXTS)
def test_so_does_one_on_keys(key):
    has_only = holds_for(lambda guards: guards.forbid(f"tuple(table) != {(key,)!r}"))
    lacks = holds_for(lambda guards: guards.forbid(f"{key!r} in table or 'other' in table"))
    for text in TEXTS:
        assert has_only({text: 0}) == (text == key) != lacks({text: 0})
    assert not has_only({key: 0, "other": 0}) and not lacks({"other": 0})


def test_a_default_is_no_part_of_a_key():
    holds = holds_for(lambda guards: guards.equal("table.get('a', 'b')", "b"))
    assert holds({}) and not holds({"a": "c", ("a", "b"): "b"})


def test_the_binary_takes_all_of_a_usual_blocks_guards_on_its_modules(tabulated):
    fused, _ = twins(models.Residual())
    fused(images())
    guards, *rest = tabulated.call_args.args
    left = set(_tabulating.tabulated(guards, *rest)).intersection(guards)
    assert len(guards) > 40 and all("args" in line for line in left)
