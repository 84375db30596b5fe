"""Small models that run as regions, and the comparison that shows a region to be invisible."""

import contextlib
import copy
import functools
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import keystr, tree_flatten_with_path

import fused_conv_bn
from fused_conv_bn import _C
from fused_conv_bn._runtime import host_steps
from fused_conv_bn.fusion import _codegen
from fused_conv_bn.fusion._regions import cutting
from tests.guards import Guards
from tests.models import programs_run, randomized

# A result may be off by so many times the plain model's error, or the floor if that is more.
TIMES_PYTORCH = 4
FLOORS = {torch.float32: 2.0**-14, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}
# In 16 bits some masks and winners fall otherwise than in float64, and each moves the gradients.
FLOORS_WITH_KINKS = {**FLOORS, torch.float16: 2.0**-5, torch.bfloat16: 2.0**-4}
MOST_WARM_UP_RUNS = 200  # Where other tests have filled the cache, a graph gives way slowly.


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype = torch.float32
    autocast: bool = False  # Then the tensors are float32 and `dtype` is autocast's.
    channels_last: bool = False
    kinks: bool = False  # ReLU and max pools, instead of smooth functions.
    tf32: bool = False  # The test must turn the switch on.

    @property
    def precision(self):
        """The dtype with as many bits."""
        return torch.float16 if self.tf32 else self.dtype

    def __str__(self):
        flags = [
            name for name in ("autocast", "channels_last", "kinks", "tf32") if getattr(self, name)
        ]
        return "-".join([str(self.dtype).removeprefix("torch."), *flags])

    def placed(self, model_or_images):
        dtype = torch.float32 if self.autocast else self.dtype
        is_model = isinstance(model_or_images, nn.Module)
        tensors = model_or_images.parameters() if is_model else [model_or_images]
        rank = max(tensor.dim() for tensor in tensors) * self.channels_last
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        memory_format = formats.get(rank, torch.contiguous_format)
        return model_or_images.to("cuda", dtype, memory_format=memory_format)


FLOAT32 = Setting()
MIXED = Setting(torch.float16, autocast=True, channels_last=True, kinks=True)
MIXED_NCHW = Setting(torch.float16, autocast=True)
BFLOAT16 = Setting(torch.bfloat16, channels_last=True)


def on_tensor_cores(dtype, kinks):
    """For `routes.on_mma_sync`."""
    return Setting(dtype, channels_last=True, kinks=kinks, tf32=dtype == torch.float32)


def in_settings(*settings):
    return pytest.mark.parametrize("setting", settings, ids=str)


both_settings = in_settings(FLOAT32, MIXED)
all_settings = in_settings(FLOAT32, MIXED, MIXED_NCHW, BFLOAT16)


def unit(in_channels=16, out_channels=16, kernel=3, act=nn.SiLU, conv=nn.Conv2d, **options):
    options = {"padding": kernel // 2, "bias": False, **options}
    parts = OrderedDict(
        conv=conv(in_channels, out_channels, kernel, **options),
        bn=randomized(nn.BatchNorm2d(out_channels)),
        act=act(),
    )
    return nn.Sequential(parts)


def chain(*middle):
    """Two layers before the modules, and two behind them."""
    return nn.Sequential(unit(3), unit(), *middle, unit(), unit())


class Excitation(nn.Module):
    def __init__(self, channels, hidden=8, gate=nn.Sigmoid):
        super().__init__()
        self.reduce, self.act = nn.Conv2d(channels, hidden, 1), nn.SiLU()
        self.expand, self.gate = nn.Conv2d(hidden, channels, 1), gate()

    def forward(self, x):
        return x * self.gate(self.expand(self.act(self.reduce(x.mean((2, 3), keepdim=True)))))


class Sum(nn.Module):
    def __init__(self, branch, shortcut=None, act=nn.Identity):
        super().__init__()
        self.branch, self.shortcut, self.act = branch, shortcut or nn.Identity(), act()

    def forward(self, x):
        shortcut = self.shortcut(x)
        return self.act(self.branch(x) + shortcut)


def network(kinks=False):
    """A stem, two residual blocks and an inverted one: one region of two segments."""
    act, linear = nn.ReLU if kinks else nn.SiLU, nn.Identity
    bottleneck = unit(16, 24, 1, act), unit(24, 24, 3, act), unit(24, 32, 1, linear)
    basic = unit(32, 32, 3, act), unit(32, 32, 3, linear)
    inverted = unit(32, 48, 1, act), unit(48, 48, 3, act, groups=48), Excitation(48)
    parts = OrderedDict(
        stem=unit(3, 16, 3, act),
        halve=nn.MaxPool2d(3, 2, 1) if kinks else unit(stride=2),
        first=Sum(nn.Sequential(*bottleneck), unit(16, 32, 1, linear), act),
        second=Sum(nn.Sequential(*basic), None, act),
        third=Sum(nn.Sequential(*inverted, unit(48, 32, 1, linear))),
        last=unit(32, 24, 3, act, bias=True),
    )
    return nn.Sequential(parts)


class Autocast(nn.Module):
    def __init__(self, net, setting):
        super().__init__()
        self.net, self.dtype = net, setting.dtype if setting.autocast else None

    def forward(self, *inputs):
        if self.dtype is None:
            return self.net(*inputs)
        with torch.autocast("cuda", self.dtype):
            return self.net(*inputs)


def fused_anew(model):
    """Equal models share their programs and graphs. This one has none from earlier tests."""
    _codegen._variants.clear()
    return fused_conv_bn.fuse(model)


@contextlib.contextmanager
def cudnn_set(**switches):
    before = {name: getattr(torch.backends.cudnn, name) for name in switches}
    try:
        for name, value in switches.items():
            setattr(torch.backends.cudnn, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(torch.backends.cudnn, name, value)


@contextlib.contextmanager
def host_steps_run():
    """Lists the names of the steps that the binary hands back to PyTorch."""
    names, run = [], host_steps.run

    def record(group, step, *arguments):
        names.append(step)
        run(group, step, *arguments)

    with mock.patch.object(host_steps, "run", record):
        yield names


def forced_segments(of_one=False):
    """No region is cut, or with `of_one` it is cut behind every member."""

    def segments(region, members, *_):
        return [range(i, i + 1) for i in members] if of_one else [members]

    return mock.patch.object(cutting, "segments", segments)


def sizes_of(programs):
    return [len(program.graph.nodes) for program in programs]


def loss_of(*outputs):
    """Its gradient is like noise. BatchNorm would cancel most of an even one."""
    total = 0
    for output in outputs:
        phases = torch.arange(output.numel(), device=output.device).square() % 1009 % 7
        total = total + (output + phases.view(output.shape).float()).sin().sum()
    return total


def taken_gradients(model):
    gradients = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return gradients


def step(model, input, call=None):
    """Forward and backward. `call(input)` takes the place of the model's own call."""
    input = input.detach().requires_grad_()
    outputs = (model if call is None else call)(input)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss_of(*outputs).backward()
    return {
        "outputs": [output.detach() for output in outputs],
        "input": [input.grad],
        "parameters": taken_gradients(model),
    }


@torch.no_grad()
def infer(model, input):
    return {"outputs": [model(input)]}


def until_replayed(run):
    """Repeats `run` until it replays graphs and captures none. Returns its last result."""
    for _ in range(MOST_WARM_UP_RUNS):
        before = _C.count_replays()
        result = run()
        after = _C.count_replays()
        is_steady = all(after[name] == before[name] for name in ("captures", "moves"))
        if after["replays"] > before["replays"] and is_steady:
            return result
        del result
    raise AssertionError(f"replay has not begun: {after}")


def _rows(*results):
    """For each tensor of equal trees: its path, and its version in each."""
    first, *others = (dict(tree_flatten_with_path(each)[0]) for each in results)
    assert all(other.keys() == first.keys() for other in others)
    for path, tensor in first.items():
        row = [tensor, *(other[path] for other in others)]
        assert len({each is None for each in row}) == 1, f"{keystr(path)} is None in some only"
        if tensor is not None:
            assert (tensor.shape, tensor.dtype) == (row[1].shape, row[1].dtype), keystr(path)
            yield path, [each.detach() for each in row]


def assert_same_bits(first, second):
    rows = dict(_rows(first, second))
    differ = torch.stack([(one != other).any() for one, other in rows.values()]).tolist()
    assert not any(differ), [keystr(p) for p, each in zip(rows, differ, strict=True) if each]


def assert_as_accurate(ours, plain, exact, setting):
    """Compares errors' roots of mean squares. A list's tensors are judged together, since the plain
    error of a small one can be near zero by luck, and its exact value by cancellation.
    """
    paths, norms = [], []
    for path, (*rounded, truth) in _rows(ours, plain, exact):
        truth = truth.double()
        paths.append(path)
        terms = torch.stack([*(each - truth for each in rounded), truth])
        norms.append(terms.reshape(3, -1).square().mean(1).sqrt())
    lists = defaultdict(dict)
    for path, each in zip(paths, torch.stack(norms).cpu(), strict=True):
        # Where float16 overflows in PyTorch, there is nothing to compare with.
        if setting.dtype != torch.float16 or each[1].isfinite() or not each[2].isfinite():
            lists[keystr(path[:-1])][keystr(path)] = each
    for name, members in lists.items():
        error, their_error, size = torch.stack(list(members.values())).unbind(1)
        assert their_error.isfinite().all(), f"{name}: the plain model's is not finite"
        is_continuous = not setting.kinks or "outputs" in name or "statistics" in name
        floor = (FLOORS if is_continuous else FLOORS_WITH_KINKS)[setting.precision]
        size = size.fmax(size.quantile(0.5)).clamp(min=1e-30)
        allowed = their_error.fmax(size * (their_error / size).median().clamp(min=floor))
        shares = dict(zip(members, (error / (TIMES_PYTORCH * allowed)).tolist(), strict=True))
        wrong = {path: share for path, share in shares.items() if not share <= 1}
        assert not wrong, f"errors, as multiples of what is allowed: {wrong}"


class Twins:
    """Four models with one state.

    `fused` is the subject. `direct` is fused too, but runs among red zones, in memory that is never
    reused, so it never replays. `plain` and `exact`, in float64, are PyTorch's.

    A scenario takes a model and an input, and returns a tree of lists of tensors.
    """

    def __init__(self, setting, net=None, size=(4, 3, 14, 14)):
        self.setting, self.input = setting, setting.placed(torch.randn(size))
        self.plain = setting.placed(Autocast(net or network(setting.kinks), setting))
        self.fused, self.direct, self.exact = (copy.deepcopy(self.plain) for _ in range(3))
        self.exact.double()
        fused_anew(self.fused.net), fused_conv_bn.fuse(self.direct.net)

    def change(self, edit):
        """Applies `edit` to each model, with the same random numbers."""
        for model in (self.fused, self.direct, self.plain, self.exact):
            torch.manual_seed(1)
            edit(model.net)
        return self

    def restore(self):
        self.fused.zero_grad()
        self.fused.load_state_dict(self.plain.state_dict())

    def warm_up(self, scenario=step):
        """Has replay begin, and leaves the state as it was."""
        with cudnn_set(deterministic=True):
            until_replayed(lambda: scenario(self.fused, self.input))
        self.restore()
        return self

    def check_replayed(self, scenario=step, same_bits=True):
        """Checks a run of the scenario that replays. Returns the fused model's programs."""

        def run():
            self.restore()
            return self._run_fused(scenario)

        programs = self._compare(scenario, functools.partial(until_replayed, run), same_bits)
        assert max(sizes_of(programs)) > 1, "no region ran"
        return programs

    def check_next(self, scenario=step, same_bits=True):
        """Checks the very next run. Returns the fused model's programs."""
        return self._compare(scenario, lambda: self._run_fused(scenario), same_bits)

    def _run_fused(self, scenario):
        with programs_run() as programs:
            return self._run(scenario, self.fused, self.input), programs

    def _run(self, scenario, model, input):
        results, buffers = scenario(model, input), list(model.buffers())
        statistics = [buffer for buffer in buffers if buffer.is_floating_point()]
        counters = [buffer for buffer in buffers if not buffer.is_floating_point()]
        return {"results": results, "statistics": statistics, "counters": counters}

    def _compare(self, scenario, run_fused, same_bits):
        guards = Guards()
        with cudnn_set(deterministic=True):
            ours, programs = run_fused()
            with guards.around_allocations():
                direct = self._run(scenario, self.direct, self.input)
            plain = self._run(scenario, self.plain, self.input)
            exact = self._run(scenario, self.exact, self.input.double())
        if guards.margins:
            guards.assert_intact()
        if ours["counters"]:
            assert torch.equal(torch.stack(ours["counters"]), torch.stack(plain["counters"]))
        assert_as_accurate(ours, plain, exact, self.setting)
        if same_bits:
            assert_same_bits(ours, direct)
        else:
            assert_as_accurate(direct, plain, exact, self.setting)
        return programs
