"""A region is invisible: a fused model does what the plain one does, once replay has begun too."""

import contextlib
import copy
import functools
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import fused_conv_bn
from fused_conv_bn._runtime import execute
from fused_conv_bn._torch_compat import COMPILER_REACHES_KERNELS
from tests.guards import allocating_with
from tests.lookalikes import Conv2dSame, DropPath
from tests.models import programs_run, randomized
from tests.regions import (
    BFLOAT16,
    FLOAT32,
    MIXED,
    MIXED_NCHW,
    Excitation,
    Setting,
    Sum,
    Twins,
    all_settings,
    assert_as_accurate,
    assert_same_bits,
    both_settings,
    chain,
    cudnn_set,
    fused_anew,
    in_settings,
    infer,
    loss_of,
    network,
    sizes_of,
    step,
    taken_gradients,
    unit,
    until_replayed,
)

pytestmark = pytest.mark.gpu


def others(input):
    """Three inputs of one signature."""
    return [input, -input, input * 0.5]


@all_settings
def test_a_training_step(setting):
    programs = Twins(setting).check_replayed()
    assert len(programs) <= 2 and sum(sizes_of(programs)) == 13


@all_settings
def test_inference_is_one_program(setting):
    assert len(Twins(setting).change(nn.Module.eval).check_replayed(infer)) == 1


@both_settings
def test_a_step_with_frozen_statistics(setting):
    Twins(setting).change(nn.Module.eval).check_replayed()


@both_settings
def test_statistics_move_without_gradients(setting):
    Twins(setting).check_replayed(infer)


def test_inference_mode_after_training():
    Twins(MIXED).warm_up().change(nn.Module.eval).check_replayed(torch.inference_mode()(infer))


@in_settings(FLOAT32, MIXED_NCHW)
def test_steps_of_an_optimizer(setting):
    def train(model, input):
        optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=0.01)
        for each in others(input):
            optimizer.zero_grad()
            loss_of(model(each)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return taken_gradients(model), infer(model, input)

    Twins(setting).check_replayed(train)


@both_settings
def test_outputs_and_gradients_outlive_later_calls(setting):
    twins = Twins(setting)
    kept = until_replayed(lambda: step(twins.fused, twins.input))
    copies, other = tree_map(torch.clone, kept), -twins.input
    until_replayed(lambda: step(twins.fused, other))
    assert_same_bits(kept, copies)


@both_settings
def test_gradients_accumulate(setting):
    def accumulate(model, input):
        for each in others(input):
            loss_of(model(each)).backward()
        return taken_gradients(model)

    Twins(setting).check_replayed(accumulate)


def test_a_gradient_changed_in_place_leaves_the_others_and_their_versions():
    twins = Twins(FLOAT32)
    first, *rest = step(twins.fused, twins.input)["parameters"]
    copies, versions = [each.clone() for each in rest], [each._version for each in rest]
    first.fill_(math.nan)
    assert_same_bits(rest, copies)
    assert [each._version for each in rest] == versions


@both_settings
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=str)
def test_several_forwards_before_their_backwards(setting, order):
    def interleave(model, input):
        outputs = [model(each) for each in others(input)]
        parameters = list(model.parameters())
        gradients = [torch.autograd.grad(loss_of(outputs[i]), parameters) for i in order]
        return {"outputs": [output.detach() for output in outputs], "parameters": gradients}

    Twins(setting).check_replayed(interleave)


@both_settings
def test_a_retained_graph_runs_again(setting):
    def twice(model, input):
        output, parameters = model(input), list(model.parameters())
        first = torch.autograd.grad(loss_of(output), parameters, retain_graph=True)
        model(-input)
        return first, torch.autograd.grad(loss_of(2 * output), parameters)

    Twins(setting).check_replayed(twice)


def test_a_freed_graph_refuses_to_run_again():
    twins = Twins(FLOAT32).warm_up()
    output = twins.fused(twins.input)
    output.backward(output.detach())
    with pytest.raises(RuntimeError, match="second time"):
        output.backward(output.detach())


def test_backward_leaves_the_callers_gradient_alone():
    twins = Twins(BFLOAT16, Sum(Sum(unit(), None), None), (4, 16, 6, 6))
    input = twins.input.requires_grad_()
    gradient = torch.randn_like(input)
    before = gradient.clone()
    until_replayed(lambda: twins.fused(input).backward(gradient))
    assert torch.equal(gradient, before)


@all_settings
@pytest.mark.parametrize("training", [True, False])
def test_double_backward(setting, training):
    def penalize(model, input):
        input = input.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(loss_of(model(input)), input, create_graph=True)
        (gradient.float().square().sum() / 64).backward()
        return {"first": [gradient.detach()], "input": [input.grad], "all": taken_gradients(model)}

    twins = Twins(setting).change(lambda net: net.train(training)).warm_up()
    twins.check_next(penalize, same_bits=False)  # A pool's scatter adds in any order.


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(unit(3), unit())
        self.left, self.right = (nn.Sequential(unit(), unit()) for _ in range(2))

    def forward(self, x):
        features = self.trunk(x)
        return self.left(features), self.right(features), features


@in_settings(FLOAT32, MIXED_NCHW)
def test_several_exits(setting):
    assert sizes_of(Twins(setting, TwoHeads()).check_replayed()) == [2, 2, 2]


@pytest.mark.parametrize("used", range(3))
def test_an_unused_heads_parameters_get_none(used):
    def of_one(model, input):
        results = step(model, input, lambda x: model(x)[used])
        assert sum(gradient is None for gradient in results["parameters"]) == (6, 6, 12)[used]
        return results

    Twins(FLOAT32, TwoHeads()).check_replayed(of_one)


def test_a_layer_whose_output_nobody_reads_moves_its_statistics_and_gets_none():
    class DeadEnd(TwoHeads):
        def forward(self, x):
            features = self.trunk(x)
            self.left(features)
            return self.right(features)

    Twins(FLOAT32, DeadEnd()).check_replayed()


def saved_bytes(model, input):
    sizes = []
    with saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        model(input)
    return sum(sizes)


@both_settings
def test_a_frozen_prefix_gets_no_gradient(setting):
    def from_images(model, input):
        loss_of(model(input)).backward()
        return taken_gradients(model)

    twins = Twins(setting).change(lambda net: net[:3].requires_grad_(False))
    twins.check_replayed(from_images)


def test_a_frozen_prefix_saves_nothing():
    def saved_behind(frozen):
        prefix = [unit().requires_grad_(False) for _ in range(frozen)]
        model = fused_anew(nn.Sequential(*prefix, unit(), unit()).cuda())
        return saved_bytes(model, torch.randn(4, 16, 12, 12, device="cuda"))

    assert saved_behind(1) == saved_behind(4) == saved_behind(20)


def norms(net):
    return [module for module in net.modules() if isinstance(module, nn.BatchNorm2d)]


def setting_on_norms(name, value):
    return lambda net: [setattr(norm, name, value) for norm in norms(net)[1::2]]


@torch.no_grad()
def new_weights(net):
    for parameter in net.parameters():
        parameter.neg_()


def new_data(net):
    for tensor in (*net.parameters(), *(norm.running_var for norm in norms(net))):
        tensor.data = tensor.data * 2


def new_parameter(net):
    conv = net.second.branch[0].conv
    conv.weight = nn.Parameter(conv.weight.detach().flip(0))


def new_strides(net):
    weight = net.second.branch[0].conv.weight
    weight.data = weight.data.transpose(2, 3)  # At the same address.


CHANGES = {
    "weights": new_weights,
    "data": new_data,
    "parameter": new_parameter,
    "strides": new_strides,
    "momentum": setting_on_norms("momentum", 0.7),
    "no momentum": setting_on_norms("momentum", None),
    "eps": setting_on_norms("eps", 0.5),
    "tracking": setting_on_norms("track_running_stats", False),
    "requires_grad": lambda net: net.second.branch[0].requires_grad_(False),
    "mode": lambda net: net.second.branch[0].bn.eval(),
    "stride": lambda net: setattr(net.last.conv, "stride", (2, 2)),
    "activation": lambda net: setattr(net.second.branch[0], "act", nn.GELU()),
    "hook": lambda net: net.second.branch[0].bn.register_forward_hook(lambda *call: -call[2]),
    "block's hook": lambda net: net.second.register_forward_pre_hook(lambda _, x: -x[0]),
    "tensor's hook": lambda net: net.stem.conv.weight.register_hook(torch.neg),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_counts_at_once(change):
    Twins(FLOAT32).warm_up().change(CHANGES[change]).check_next()


@pytest.mark.parametrize("change", ["weights", "data", "eps"])
@pytest.mark.parametrize("scenario", [step, infer])
def test_no_cast_or_folded_parameter_outlives_its_call(change, scenario):
    twins = Twins(MIXED).change(lambda net: net.train(scenario is step))
    twins.warm_up(scenario).change(CHANGES[change]).check_next(scenario)


@pytest.mark.parametrize("switch", [{"allow_tf32": True}, {"deterministic": False}], ids=str)
def test_a_switch_set_back_between_two_steps_counts_at_once(switch):
    twins = Twins(FLOAT32, chain(unit(16, 64), unit(64, 64), unit(64, 16)))
    with cudnn_set(**{"deterministic": True, **switch}):
        until_replayed(lambda: step(twins.fused, twins.input))
    twins.restore()
    twins.check_next()


def test_cudnn_turned_off_between_two_steps():
    twins = Twins(FLOAT32).warm_up()
    with cudnn_set(enabled=False):
        twins.check_next(same_bits=False)


def changing_before_backward(pick):
    def scenario(model, input):
        def call(x):
            output = model(x := x.clone())
            with torch.no_grad():
                for tensor in pick(model.net, x):
                    tensor.add_(1)
            return output

        return step(model, input, call)

    return scenario


@all_settings
def test_a_batch_norms_bias_may_change_before_backward(setting):
    scenario = changing_before_backward(lambda net, _: [norm.bias for norm in norms(net)])
    Twins(setting).check_replayed(scenario)


def test_under_autocast_a_weight_and_the_input_may_change_before_backward():
    twins = Twins(MIXED)
    scenario = changing_before_backward(
        lambda net, x: [x, net.stem.conv.weight, net.last[0].weight]
    )

    def run(scenario):
        twins.restore()
        return scenario(twins.fused, twins.input)

    with cudnn_set(deterministic=True):
        assert_same_bits(until_replayed(lambda: run(scenario)), run(step))


@pytest.mark.parametrize(
    "pick",
    [lambda _, x: [x], lambda net, _: [net.last.conv.weight], lambda net, _: [net.stem.bn.weight]],
    ids=["input", "weight", "bn_weight"],
)
def test_what_pytorch_saves_may_not_change_before_backward(pick):
    twins = Twins(FLOAT32).warm_up()
    for model in (twins.plain, twins.fused):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            changing_before_backward(pick)(model, twins.input)


@in_settings(FLOAT32, BFLOAT16)
def test_the_output_may_be_overwritten(setting):
    Twins(setting).check_replayed(lambda model, x: step(model, x, lambda x: model(x).mul_(-2)))


def checkpointed(model, input, reentrant=False):
    return step(model, input, functools.partial(checkpoint, model, use_reentrant=reentrant))


@both_settings
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(setting, reentrant):
    twins = Twins(setting).change(setting_on_norms("momentum", 0.5))
    twins.check_replayed(functools.partial(checkpointed, reentrant=reentrant))


def offloading(scenario, twins):
    def offloaded(model, input):
        is_fused = model in (twins.fused, twins.direct)
        # Tensors come back contiguous.
        with save_on_cpu(pin_memory=True) if is_fused else contextlib.nullcontext():
            return scenario(model, input)

    return offloaded


@both_settings
def test_offloading(setting):
    twins = Twins(setting)
    twins.check_replayed(offloading(step, twins))


@in_settings(MIXED, BFLOAT16)
def test_checkpointing_with_offloading_in_channels_last(setting):
    twins = Twins(setting)
    twins.check_replayed(offloading(checkpointed, twins))


def pre_activation_block():
    return Sum(nn.Sequential(randomized(nn.BatchNorm2d(16)), nn.SiLU(), unit()))


@pytest.mark.parametrize("start", ["weights in NCHW", "bare BatchNorm"])
def test_a_checkpoint_whose_format_came_from_its_offloaded_input(start):
    setting = Setting(channels_last=True)
    if start == "bare BatchNorm":
        twins = Twins(setting, nn.Sequential(pre_activation_block(), unit()), (4, 16, 6, 6))
    else:
        twins = Twins(setting).change(lambda net: net.to(memory_format=torch.contiguous_format))
    twins.check_replayed(offloading(checkpointed, twins))


def test_threads_share_a_model():
    def in_threads(model, input):
        def differentiate(each):
            output = model(each)
            gradients = torch.autograd.grad(loss_of(output), list(model.parameters()))
            return {"outputs": [output.detach()], "parameters": gradients}

        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(differentiate, others(input) * 2))

    twins = Twins(MIXED).change(nn.Module.eval).warm_up()
    with cudnn_set(deterministic=True):
        for _ in range(8):
            in_threads(twins.fused, twins.input)
    twins.check_next(in_threads)


@both_settings
def test_a_side_stream(setting):
    stream = torch.cuda.Stream()

    def on_the_side(model, input):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            late = torch.full_like(input, math.nan)
            torch.cuda._sleep(5_000_000)  # A launch on another stream would read the NaNs.
            results = step(model, late.copy_(input))
        torch.cuda.current_stream().wait_stream(stream)
        return results

    Twins(setting).check_replayed(on_the_side)


@pytest.mark.skipif(not COMPILER_REACHES_KERNELS, reason="the compiler sees the plain model")
def test_compiled_and_eager_steps_take_turns():
    torch.compiler.reset()
    twins = Twins(FLOAT32, nn.Sequential(unit(3), Sum(unit()))).warm_up()
    compiled = torch.compile(twins.fused, fullgraph=True, backend="aot_eager")
    twins.check_next(lambda m, x: step(m, x, compiled if m is twins.fused else m), same_bits=False)
    twins.warm_up().check_next(same_bits=False)


def test_a_grad_scaler_skips_a_step():
    def train(model, input):
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
        scaler = torch.amp.GradScaler("cuda", init_scale=4)
        for factor in (1, math.inf, 1):
            optimizer.zero_grad()
            scaler.scale(loss_of(model(input)) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2
        return taken_gradients(model), infer(model, input)

    Twins(MIXED_NCHW).check_replayed(train)


def test_a_step_is_right_after_any_allocation_has_failed():
    twins = Twins(MIXED).warm_up()

    def allocate(shape, strides, dtype):
        if next(count) == failing:
            raise torch.OutOfMemoryError
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    for failing in itertools.count():  # noqa: B007 (`allocate` reads it)
        count = itertools.count()
        with allocating_with(allocate), contextlib.suppress(torch.OutOfMemoryError):
            step(twins.fused, twins.input)
            break
    assert failing >= 6
    twins.restore()
    twins.check_next()


def test_a_step_is_right_after_the_gpu_has_run_out_of_memory():
    twins = Twins(MIXED).warm_up()
    huge = twins.input[:1, :, :1, :1].expand(128, 3, 512, 512)
    torch.cuda.empty_cache()  # Which also unmaps memory that the graphs have used.
    room = torch.cuda.memory_reserved() + (256 << 20)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            twins.fused(huge)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    twins.check_next()
    twins.warm_up().check_next(same_bits=False)


@pytest.fixture(scope="module")
def world_of_one(tmp_path_factory):
    store = tmp_path_factory.mktemp("world") / "store"
    with mock.patch.dict("os.environ", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("nccl", f"file://{store}", world_size=1, rank=0)
        yield
        dist.destroy_process_group()


def test_distributed_data_parallel(world_of_one):
    twins = Twins(MIXED)
    wrapped = nn.parallel.DistributedDataParallel(twins.fused)
    twins.check_replayed(lambda m, x: step(m, x, wrapped if m is twins.fused else m))


def test_half_of_the_gradients_are_sent_before_half_of_backward_has_run(world_of_one):
    layers, channels = [unit(3, 8)], 8
    for width in (8, 16, 32, 64):  # As a ResNet's, the weights grow as the images shrink.
        layers += [unit(channels, width, stride=2), *(Sum(unit(width, width)) for _ in range(7))]
        channels = width
    model = nn.Sequential(*layers).cuda()
    wrapped = nn.parallel.DistributedDataParallel(fused_anew(model), bucket_cap_mb=0.05)
    input, backward, done, sent = torch.randn(4, 3, 32, 32).cuda(), execute.backward, [], []

    def count(program, *arguments):
        done.append(len(program.graph.nodes))
        return backward(program, *arguments)

    def send(_, bucket):
        sent.append((sum(done), bucket.buffer().nbytes))
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    wrapped.register_comm_hook(None, send)
    for _ in range(3):  # The buckets take backward's order after the first step.
        done.clear(), sent.clear()
        with mock.patch.object(execute, "backward", count):
            step(wrapped, input)
    assert sum(done) == len(layers) and min(done) > 1
    early = sum(size for progress, size in sent if progress < len(layers) / 2)
    assert early >= sum(size for _, size in sent) / 2


def test_fully_shard(world_of_one):
    twins = Twins(FLOAT32)
    net = twins.fused.net
    for module in (net.first, net.second, net.third, twins.fused):
        fully_shard(module)
    with programs_run() as programs:
        ours = until_replayed(lambda: step(twins.fused, twins.input))
    ours["parameters"] = [gradient.to_local() for gradient in ours["parameters"]]
    assert max(sizes_of(programs)) > 1
    plain, exact = step(twins.plain, twins.input), step(twins.exact, twins.input.double())
    assert_as_accurate(ours, plain, exact, FLOAT32)


def test_a_sync_batch_norm_runs_alone_in_training_only(world_of_one):
    twins = Twins(FLOAT32, chain(unit()))
    for model in (twins.fused, twins.direct):
        nn.SyncBatchNorm.convert_sync_batchnorm(model.net[2])
    assert sizes_of(twins.check_replayed()) == [2, 1, 2]
    assert sizes_of(twins.change(nn.Module.eval).check_next(infer, same_bits=False)) == [5]


class AddsMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Sequential(unit(3), unit()), nn.Sequential(unit(), unit())
        self.middle = unit(act=nn.Identity)

    def forward(self, x):
        mean = x.mean((1, 2, 3), keepdim=True)
        return self.after(self.middle(self.before(x)) + mean)


# Each model, and the nodes of its programs.
WITH_A_MEMBER_ALONE = {
    "reflect padding": (lambda: chain(unit(padding_mode="reflect")), [2, 1, 2]),
    "broadcast residual": (AddsMean, [2, 1, 2]),
    "dilated pool": (lambda: chain(nn.MaxPool2d(3, 2, 1, dilation=2)), [2, 2]),
    "wide pool": (lambda: chain(nn.MaxPool2d(17, 1, 8)), [2, 2]),
    "large excitation": (
        lambda: chain(unit(16, 528, 1), Excitation(528, 512), unit(528, 16, 1)),
        [3, 3],
    ),
}


@pytest.mark.parametrize("member", WITH_A_MEMBER_ALONE)
@in_settings(FLOAT32, Setting(torch.float16, autocast=True, kinks=True))
def test_a_member_that_the_kernels_cannot_serve_runs_alone(member, setting):
    make, sizes = WITH_A_MEMBER_ALONE[member]
    twins = Twins(setting, make(), (4, 3, 8, 8))
    assert sizes_of(twins.check_replayed(same_bits=member != "reflect padding")) == sizes


def test_a_residual_reaches_across_a_member_that_runs_alone():
    branch = nn.Sequential(unit(), unit(padding_mode="circular"), unit())
    programs = Twins(MIXED_NCHW, chain(Sum(branch))).check_replayed()
    assert sum(sizes_of(programs)) == 7


@in_settings(FLOAT32, BFLOAT16)
def test_stochastic_depth_draws_what_the_plain_model_draws(setting):
    class DropsInFloat64(DropPath):  # Which by itself would draw other numbers.
        def forward(self, x):
            return x * super().forward(x.new_ones(len(x), 1, 1, 1, dtype=setting.dtype))

    def seeded(model, input):
        torch.manual_seed(2)
        return step(model, input), step(model, input), {"next": [torch.rand(4, device="cuda")]}

    branches = [nn.Sequential(unit(), unit(act=nn.Identity), DropPath(0.5)) for _ in range(3)]
    twins = Twins(setting, nn.Sequential(unit(3), *map(Sum, branches)), (8, 3, 6, 6))
    for block in twins.exact.net[1:]:
        block.branch[2] = DropsInFloat64(0.5)
    assert sizes_of(twins.check_replayed(seeded)) == [7, 7]


@in_settings(FLOAT32, MIXED_NCHW, BFLOAT16)
@pytest.mark.parametrize("size", [(16, 16), (15, 18)], ids=str)
def test_tensorflows_same_padding(setting, size):
    same = functools.partial(unit, conv=Conv2dSame, padding=0, stride=2)
    net = nn.Sequential(same(3, 24), same(24, 24, 5, groups=24), same(24, 32, 2, stride=1))
    assert sizes_of(Twins(setting, net, (4, 3, *size)).check_replayed()) == [3]


@in_settings(FLOAT32, MIXED_NCHW, BFLOAT16)
def test_a_module_used_twice(setting):
    shared = unit()
    Twins(setting, chain(shared, shared, Sum(shared))).check_replayed()


def test_tied_weights():
    net = chain(unit())
    net[3].conv.weight, net[3].bn.weight = net[1].conv.weight, net[1].bn.bias
    Twins(MIXED_NCHW, net).check_replayed()


@in_settings(FLOAT32, BFLOAT16)
def test_pre_activation_blocks_start_with_a_bare_batch_norm(setting):
    net = nn.Sequential(pre_activation_block(), pre_activation_block())
    programs = Twins(setting, net, (4, 16, 6, 6)).check_replayed()
    assert sizes_of(programs) == [4]


@pytest.mark.parametrize(
    "faulty",
    [lambda: unit(8), lambda: unit(kernel=9, padding=0), lambda: unit(kernel=6, padding=0)],
    ids=["channels", "kernel", "one value"],
)
def test_an_error_comes_where_pytorchs_does(faulty):
    twins, errors = Twins(FLOAT32, chain(faulty()), (1, 3, 6, 6)), []
    for model in (twins.fused, twins.plain):
        with pytest.raises((RuntimeError, ValueError)) as error:
            model(twins.input)
        errors.append(error.type)
    assert errors[0] is errors[1]
    for index in (0, 1, 3, 4):
        ours, theirs = twins.fused.net[index].bn, twins.plain.net[index].bn
        assert ours.num_batches_tracked == (index < 2)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-4)


def test_a_copy_of_a_replaying_model_has_its_own_state():
    twins = Twins(FLOAT32).warm_up()
    original, twins.fused = twins.fused, copy.deepcopy(twins.fused)
    twins.check_next()
    assert not any(norm.num_batches_tracked for norm in norms(original))


@pytest.mark.parametrize("route", ["library", "reference"])
def test_use_route_reaches_inside_a_replaying_region(route):
    twins = Twins(BFLOAT16, chain()).warm_up()
    with fused_conv_bn.use_route(route):
        programs = twins.check_next()
    routes = [decision.route for each in programs for decision in each.binary.decisions]
    assert routes == ["library"] * 4 * (route == "library")


def test_a_forced_route_that_cannot_serve_a_member_says_why():
    model = fused_anew(network().cuda())
    with fused_conv_bn.use_route("gram"), pytest.raises(RuntimeError, match="cannot serve"):
        model(torch.randn(4, 3, 8, 8, device="cuda"))
