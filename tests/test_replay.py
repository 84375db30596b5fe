"""Launches that recur are replayed from CUDA graphs, with no static buffers and no switch."""

import gc
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from fused_conv_bn import _C
from tests.models import programs_run
from tests.regions import (
    FLOAT32,
    MIXED,
    MOST_WARM_UP_RUNS,
    Twins,
    assert_as_accurate,
    assert_same_bits,
    both_settings,
    chain,
    cudnn_set,
    fused_anew,
    host_steps_run,
    infer,
    loss_of,
    step,
    until_replayed,
)

pytestmark = pytest.mark.gpu


def counted(name):
    return _C.count_replays()[name]


def in_a_new_process(function):
    code = f"from tests.test_replay import {function.__name__} as run; run()"
    root = Path(__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(autouse=True)
def without_earlier_models():
    """Their graphs would be counted, and might go at any moment."""
    gc.collect()


@both_settings
def test_each_pass_of_each_segment_comes_to_be_one_replay(setting):
    twins = Twins(setting)

    def replays_of_a_step():
        before = counted("replays")
        step(twins.fused, twins.input)
        return counted("replays") - before

    with programs_run() as programs:
        replays_of_a_step()
    assert any(replays_of_a_step() == 2 * len(programs) for _ in range(MOST_WARM_UP_RUNS))


def test_a_call_that_does_not_recur_is_not_captured():
    twins, before = Twins(FLOAT32), counted("captures")
    step(twins.fused, twins.input)
    assert counted("captures") == before


def test_a_replay_reads_the_inputs_new_values():
    twins = Twins(MIXED).warm_up()
    twins.input.copy_(torch.randn(twins.input.shape))
    twins.check_next()


def test_inputs_at_ever_new_addresses_are_replayed_too():
    twins = Twins(FLOAT32).change(nn.Module.eval)
    inputs = iter(torch.randn(MOST_WARM_UP_RUNS, *twins.input.shape).cuda())
    input, ours = until_replayed(lambda: (input := next(inputs), infer(twins.fused, input)))
    plain, exact = infer(twins.plain, input), infer(twins.exact, input.double())
    assert_as_accurate(ours, plain, exact, FLOAT32)


def steady_loop():
    """Returns a function that runs a call for each momentum, and counts what became of them."""
    twins = Twins(FLOAT32, chain())
    for _ in range(30):
        infer(twins.fused, twins.input)

    def run(momenta):
        before = _C.count_replays()
        for momentum in momenta:
            twins.fused.net[1].bn.momentum = momentum
            infer(twins.fused, twins.input)
        return {name: count - before[name] for name, count in _C.count_replays().items()}

    return run


def loop_that_moves():
    counts = steady_loop()([0.2, 0.3, *[0.4] * 8])
    assert counts == dict(replays=10, captures=0, moves=3, graphs=0)


def loop_that_never_settles():
    counts = steady_loop()(1 / (index + 11) for index in range(50))
    assert counts["captures"] == 0 and 0 < counts["moves"] <= 10


def loop_that_begins_to_take_turns():
    run, turns = steady_loop(), [0.2, 0.3, 0.4] * 15
    run(turns)
    assert run(turns) == dict(replays=len(turns), captures=0, moves=0, graphs=0)


@pytest.mark.parametrize(
    "loop", [loop_that_moves, loop_that_never_settles, loop_that_begins_to_take_turns]
)
def test_a_graph_follows_its_loop(loop):
    """In a process whose cache of graphs has room."""
    in_a_new_process(loop)


@both_settings
def test_a_graph_may_be_moved_while_it_is_in_flight(setting):
    twins = Twins(setting)
    inputs = [torch.randn_like(twins.input) for _ in range(3)]

    def on_each_input(model, like):
        if model is twins.fused:
            torch.cuda._sleep(500_000_000)
        return [step(model, each.to(like.dtype)) for each in inputs]

    with cudnn_set(deterministic=True):
        for _ in range(MOST_WARM_UP_RUNS):
            step(twins.fused, twins.input)
    twins.restore()
    before = counted("moves")
    twins.check_next(on_each_input)
    assert counted("moves") > before


def test_a_cumulative_average_moves_on_with_each_replay():
    def without_momentum(net):
        for module in net.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = None

    def on_drifting_inputs(model, input):
        return [infer(model, input + shift) for shift in range(4)]

    Twins(FLOAT32).change(without_momentum).check_replayed(on_drifting_inputs)


def test_a_momentum_that_changes_on_every_step_is_never_captured():
    twins, before = Twins(FLOAT32, chain()), counted("captures")

    def scheduled(model, input):
        for index in range(12):
            model.net[1].bn.momentum = 1 / (index + 2)
            results = infer(model, input + index)
        return results

    twins.check_next(scheduled)
    assert counted("captures") == before


def test_the_graphs_of_one_program_are_bounded():
    twins, before = Twins(FLOAT32, chain(), (2, 3, 4, 4)), counted("graphs")
    for index in range(100):
        twins.fused.net[1].bn.momentum = 1 / (index + 2)
        for _ in range(4):
            infer(twins.fused, twins.input)
    assert counted("graphs") - before <= 64


def test_no_memory_stays_allocated_between_calls():
    twins = Twins(MIXED)
    before = torch.cuda.memory_allocated()
    until_replayed(lambda: step(twins.fused, twins.input))
    assert torch.cuda.memory_allocated() <= before


def test_a_new_size_on_every_call_leaves_neither_memory_nor_graphs():
    model = fused_anew(chain().cuda().eval())
    memory, captures = torch.cuda.memory_allocated(), counted("captures")
    for size in range(4, 24):
        infer(model, torch.randn(2, 3, size, size, device="cuda"))
    assert torch.cuda.memory_allocated() <= memory and counted("captures") == captures


def test_a_model_may_be_dropped_while_its_graphs_are_in_flight():
    twins = Twins(MIXED)

    def from_the_start():
        twins.restore()
        return step(twins.fused, twins.input)

    with cudnn_set(deterministic=True):
        expected = from_the_start()
        until_replayed(from_the_start)
        torch.cuda._sleep(2_000_000_000)  # A second, which a collection may take.
        results = until_replayed(from_the_start)
    graphs = counted("graphs")
    twins.fused = twins.direct = None
    gc.collect()
    assert counted("graphs") < graphs
    assert_same_bits(results, expected)


def test_another_thread_may_wait_for_the_device_all_the_while():
    """CUDA refuses that wait while any stream of the process is being captured."""
    twins, errors, done = Twins(MIXED), [], threading.Event()
    step(twins.fused, twins.input)

    def wait_again_and_again():
        while not done.is_set():
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                errors.append(error)

    thread = threading.Thread(target=wait_again_and_again)
    thread.start()
    try:
        with cudnn_set(deterministic=True):
            for index in range(8):  # Each momentum has graphs of its own.
                twins.fused.net.last.bn.momentum = twins.fused.net.stem.bn.momentum = (
                    0.8 - index / 10
                )
                for _ in range(5):
                    step(twins.fused, twins.input)
    finally:
        done.set()
        thread.join()
    assert not errors, f"{len(errors)} waits failed, the first with: {errors[0]}"
    twins.restore()
    twins.check_next()


def check_a_users_graph(twins):
    """Captures a step, and replays it on two new inputs."""

    def differentiate(model, input):
        output = model(input)
        gradients = torch.autograd.grad(loss_of(output), list(model.parameters()))
        return {"outputs": [output.detach()], "parameters": gradients}

    graph, before = torch.cuda.CUDAGraph(), _C.count_replays()
    with cudnn_set(deterministic=True), host_steps_run() as by_pytorch, torch.cuda.graph(graph):
        captured = differentiate(twins.fused, twins.input)
    assert not by_pytorch
    assert all(counted(name) == before[name] for name in ("replays", "captures", "moves"))

    def scenario(model, input):
        if model is not twins.fused:
            return differentiate(model, input)
        graph.replay()
        return captured

    for _ in range(2):
        twins.input.copy_(torch.randn(twins.input.shape))
        twins.check_next(scenario)


@both_settings
def test_the_users_own_graph_takes_direct_launches(setting):
    check_a_users_graph(Twins(setting).warm_up())


def first_call_in_a_users_graph():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    check_a_users_graph(Twins(FLOAT32))


def test_a_processes_first_call_may_be_inside_the_users_graph():
    """cuDNN's plans and handles are then made during the capture, on autograd's thread too."""
    in_a_new_process(first_call_in_a_users_graph)
