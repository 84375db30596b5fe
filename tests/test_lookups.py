"""The binary's lookups, which stand in for lines of Python."""

import abc
import types
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn

from fused_conv_bn._lookups import Lookups
from fused_conv_bn.fusion._regions.region import Member, Region
from tests import models
from tests.models import assert_same_step, twins


def attribute_reader(name):
    lookups = Lookups(1)
    read = lookups.reader([lookups.add("attribute", 0, lookups.constant(name))])
    return lambda owner: (read((owner,)) or [["missing"]])[0][0]


def instance():
    class Base:
        shared = 1

        def method(self): ...

    class Derived(Base, metaclass=abc.ABCMeta):
        pass

    made = Derived()
    made.own = 2
    return made


def base_of(owner):
    return type(owner).__base__


CHANGES = {
    "set": lambda owner, name: setattr(owner, name, 7),
    "set in its dictionary": lambda owner, name: vars(owner).update({name: 7}),
    "deleted": lambda owner, name: vars(owner).pop(name, None),
    "another dictionary": lambda owner, name: setattr(owner, "__dict__", {name: 7}),
    "another class": lambda owner, name: setattr(owner, "__class__", type("C", (), {name: 7})),
    "set in a base": lambda owner, name: setattr(base_of(owner), name, 7),
    "a property": lambda owner, name: setattr(base_of(owner), name, property(lambda _: 7)),
    "computed": lambda owner, name: setattr(base_of(owner), "__getattribute__", lambda *_: 7),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["own", "shared", "absent"])
def test_an_attribute_is_what_getattr_gives(name, change):
    owner, read = instance(), attribute_reader(name)
    assert read(owner) == read(owner) == getattr(owner, name, "missing")
    CHANGES[change](owner, name)
    assert read(owner) == read(owner) == getattr(owner, name, "missing")


def test_so_is_that_of_a_class_a_function_or_a_python_module():
    kind, function, module = type(instance()), lambda: 1, types.ModuleType("module")
    module.member = 1
    for owner, holder, name, value in [
        (kind, kind.__base__, "method", lambda: 2),
        (kind, kind, "method", len),
        (function, function, "__code__", instance.__code__),
        (module, module, "member", 2),
    ]:
        read = attribute_reader(name)
        assert read(owner) is read(owner) is getattr(owner, name)
        setattr(holder, name, value)
        assert read(owner) is value


@pytest.mark.parametrize("hook", ["value", "__getattr__"])
def test_a_computed_attribute_is_computed_on_every_call(hook):
    counter = iter(range(3))
    compute = property(lambda _: next(counter)) if hook == "value" else lambda *_: next(counter)
    owner, read = type("Computing", (), {hook: compute})(), attribute_reader("value")
    assert [read(owner) for _ in range(3)] == [0, 1, 2]


def test_the_objects_of_earlier_calls_may_be_gone_and_a_lookup_may_call_its_own_list():
    """Either replaces the addresses that are prefetched."""
    lookups = Lookups(1)
    table = lookups.add("attribute", 0, lookups.constant("table"))
    read = lookups.reader([lookups.add("item", table, lookups.constant("value"))])

    class Nested:
        def __init__(self, depth):
            self.depth = depth

        @property
        def table(self):
            value = read((Nested(self.depth - 1),))[0][0] + 1 if self.depth else 0
            return {**dict.fromkeys(range(self.depth**2)), "value": value}

    assert [read((Nested(depth),))[0][0] for depth in range(30)] == list(range(30))


def test_an_interrupt_is_not_taken_for_a_failed_check():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        attribute_reader("value")(type("Slow", (), {"value": property(interrupt)})())


def test_a_region_reads_the_tensors_and_settings_of_the_moment_and_keeps_none_alive():
    conv, norm = modules = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)
    region = Region(1, ["conv", "norm"], [Member(None, (0, 1), (0,), True)])

    def check():
        for _ in range(2):
            rest, _, settings, momenta, present = region.read(modules)
            for (place, name), number in region.numbers.items():
                assert rest[number - region.inputs] is getattr(modules[place], name)
            assert [id(each) for each in rest if each is not None] == list(map(id, present))
            assert settings[0] == conv.stride and settings[-1] == norm.eps
            assert momenta == (norm.momentum,)

    check()
    replaced = weakref.ref(conv.weight)
    conv.weight = nn.Parameter(torch.zeros(2, 2, 1, 1))
    assert replaced() is None
    check()
    for module, name, value in [
        (conv, "bias", None),
        (conv, "stride", (2, 2)),
        (norm, "running_var", torch.ones(2)),
        (norm, "eps", 0.5),
        (norm, "momentum", None),
    ]:
        setattr(module, name, value)
        check()
    del conv.weight
    assert region.read(modules) is None
    for _ in range(2):
        conv.weight = torch.ones(2, 2, 1, 1)  # A plain attribute, as pruning leaves it.
        check()


def negate(module, inputs, output):
    return -output


def reorder(model):
    model[0]._modules.move_to_end("2", last=False)


EDITS = {
    "hook": lambda model: model[0][1].register_forward_hook(negate),
    "hook on a block": lambda model: model[0].register_forward_hook(negate),
    "child": lambda model: model[0].__setitem__(2, nn.SiLU()),
    "another child": lambda model: model[0].append(nn.Tanh()),
    "order": reorder,
    "class": lambda model: setattr(model[0][2], "__class__", nn.Tanh),
    "setting": lambda model: setattr(model[0][2], "negative_slope", 0.5),
    "forward": lambda model: setattr(model[0][2], "forward", torch.sin),
    "a block's forward": lambda model: setattr(model[0], "forward", torch.sin),
}


@pytest.mark.parametrize("edit", EDITS)
def test_guards_that_have_passed_many_times_notice_an_edit(edit):
    block = nn.Sequential(models.conv(), models.norm(), nn.LeakyReLU(0.1))
    if edit == "order":
        block._modules = OrderedDict(block._modules)
    fused, plain = twins(nn.Sequential(block, models.conv(), models.norm()))
    for _ in range(3):
        assert len(assert_same_step(fused, plain)) == 2
    for model in (fused, plain):
        EDITS[edit](model)
    assert_same_step(fused, plain)


@pytest.mark.parametrize("bound, value", [("max_val", 0.5), ("min_val", -1.0), ("max_val", 1)])
def test_so_they_do_in_a_relu6s_bounds(bound, value):
    fused, plain = twins(nn.Sequential(models.conv(), models.norm(), nn.ReLU6()))
    for _ in range(3):
        assert_same_step(fused, plain)
    for model in (fused, plain):
        setattr(model[2], bound, value)
    assert_same_step(fused, plain)
