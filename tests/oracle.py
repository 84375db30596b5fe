"""The oracle, which is the formulas in float64, and the one tolerance.

A result may be off by twice what PyTorch's is in the same dtype, channel by channel, plus a floor:
what one rounding of the quantities that it is made from would do to it.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from tests.guards import Guards
from tests.layers import GEOMETRY, STATE, arrange, copied, fused, in_float64, leaves

# Half a unit in the last place in 16 bits. float32 is also the type of every intermediate result.
ROUNDING = {torch.float32: 2.0**-22, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}
KINKS = {nn.ReLU: [0], nn.LeakyReLU: [0], nn.ReLU6: [0, 6], nn.Hardswish: [-3, 3]}


def convolve(arguments, input, weight, bias=None):
    if weight is None:
        return input
    return F.conv2d(input, weight, bias, **{name: arguments[name] for name in GEOMETRY})


def finish(arguments, normalized):
    """Returns the activation's input and the layer's output."""
    residual = arguments["residual"]
    residual = 0 if residual is None else residual.to(normalized.dtype)
    activation = arguments["activation"] or (lambda z: z)
    z = (normalized * arguments["scale"]).to(normalized.dtype)
    if arguments["residual_after_activation"]:
        return z, activation(z) + residual
    z = z + residual
    return z, activation(z)


def count_batch(arguments):
    """Returns the momentum."""
    counter = arguments["num_batches_tracked"]
    if arguments["training"] and counter is not None:
        counter += 1
    return 1 / counter.item() if arguments["momentum"] is None else arguments["momentum"]


def pytorch(arguments):
    a = SimpleNamespace(**arguments)
    y = convolve(arguments, a.input, a.weight, a.bias)
    if a.bn_weight is None and a.bn_bias is not None:  # Or backward fails on CUDA.
        a.bn_weight = torch.ones_like(a.bn_bias)
    vectors = (a.running_mean, a.running_var, a.bn_weight, a.bn_bias)
    return finish(arguments, F.batch_norm(y, *vectors, a.training, count_batch(arguments), a.eps))[
        1
    ]


def formulas(arguments):
    """The output and what leads to it."""
    a = SimpleNamespace(**arguments)
    y = convolve(arguments, a.input, a.weight, a.bias)
    axes, per_channel = [0, *range(2, y.dim())], (-1, *[1] * (y.dim() - 2))
    momentum = count_batch(arguments)
    mean, variance = a.running_mean, a.running_var
    if a.training:
        mean = y.mean(axes)
        variance = (y - mean.view(per_channel)).square().mean(axes)
        if a.running_mean is not None:
            count = y.numel() // y.shape[1]
            a.running_mean.lerp_(mean.detach(), momentum)
            a.running_var.lerp_(variance.detach() * count / (count - 1), momentum)
    rstd = (variance + a.eps).rsqrt().view(per_channel)
    normalized = (y - mean.view(per_channel)) * rstd
    gamma = 1 if a.bn_weight is None else a.bn_weight.view(per_channel)
    beta = 0 if a.bn_bias is None else a.bn_bias.view(per_channel)
    z, output = finish(arguments, normalized * gamma + beta)
    return SimpleNamespace(**locals())


def peaks(tensor, axis=1):
    """The largest magnitude in each channel."""
    tensor = tensor.detach().abs()
    return tensor if tensor.dim() <= 1 else tensor.transpose(0, axis).flatten(1).amax(1)


@torch.no_grad()
def forward_sizes(arguments, exact):
    """For each channel, the size of the terms of which each result is made."""
    a, flat = exact.a, torch.ones(exact.y.shape[1], device=exact.y.device)
    y_size = peaks(exact.y)
    if a.weight is not None:
        terms = convolve(arguments, a.input.square(), a.weight.square())
        y_size = y_size + peaks(terms).sqrt()
    rstd = exact.rstd.flatten()
    condition = 1 + y_size * rstd
    gain = flat * torch.as_tensor(exact.gamma).flatten().abs().to(flat.device)
    gain = gain * torch.as_tensor(a.scale).abs().max().item()
    z_size = gain * condition + peaks(exact.z)
    sizes = {"output": z_size, "running_mean": y_size, "running_var": 2 * y_size / rstd}
    return SimpleNamespace(of=sizes, z=z_size, condition=condition, gain=gain, rstd=rstd)


def gradient_sizes(arguments, exact, sizes, grad_output):
    a = exact.a
    # A smooth activation turns an error in z into one in the gradient.
    curved = isinstance(a.activation, (nn.SiLU, nn.Hardswish, nn.GELU))
    condition = sizes.condition + (sizes.z if curved else 0)
    g_size = peaks(grad_output) * condition
    sum_size = grad_output.transpose(0, 1).flatten(1).norm(dim=1) * condition * 2
    scale = torch.as_tensor(a.scale).abs().max().item()
    y_size = g_size * sizes.gain * sizes.rstd
    of = {
        "residual": g_size,
        "bn_bias": sum_size * scale,
        "bn_weight": sum_size * scale * peaks(exact.normalized).clamp(min=1),
        "bias": sum_size * sizes.gain * sizes.rstd,
        "input": y_size,
    }
    if a.weight is not None:  # Errors in grad_y add up as a root of squares.
        squares = [t.detach().square().requires_grad_() for t in (a.input, a.weight)]
        y = convolve(arguments, *squares)
        spread = y_size.square().view(exact.per_channel).expand_as(y).contiguous()
        of_input, of_weight = torch.autograd.grad(y, squares, spread)
        of.update(input=peaks(of_input).sqrt(), weight=peaks(of_weight, 0).sqrt())
    return of


def assert_within_tolerance(name, ours, theirs, exact, size, rounding):
    assert ours.shape == theirs.shape and ours.dtype == theirs.dtype, name
    axis = 0 if name == "weight" else 1
    limits = torch.finfo(ours.dtype)
    floor = rounding * (size + peaks(exact, axis)) + limits.smallest_normal * limits.eps
    their_error = peaks(theirs - exact, axis)
    allowed = 2 * their_error + floor
    error = peaks(ours - exact, axis)
    # Where float16 overflows in PyTorch, there is nothing to compare with.
    wrong = ~(error <= allowed) & their_error.isfinite()
    assert not wrong.any(), (
        f"{name}: channels {wrong.nonzero().flatten()[:8].tolist()} are off by "
        f"{error[wrong][:8].tolist()}, with {allowed[wrong][:8].tolist()} allowed"
    )


def check(layer, route, prepare=None, differentiate=torch.autograd.grad, gradient_scale=1):
    """Runs the layer on the route, and holds every result to the oracle. Returns the results."""
    arguments = layer.arguments(route.device)
    if prepare:
        with torch.no_grad():
            prepare(arguments)
    guards = Guards()
    ours = copied(arguments, lambda t: guards.copy(t, layer.misalignment))
    theirs, exactly = copied(arguments), in_float64(arguments)
    if route.device == "cpu":  # PyTorch's channels_last kernels for the CPU are no yardstick.
        theirs = copied(arguments, lambda t: arrange(t, "nchw"))
    if layer.autocast:
        for name in ("input", "weight", "residual"):
            if exactly[name] is not None and (name != "input" or layer.out_channels):
                exactly[name].data = exactly[name].data.to(layer.dtype).double()

    with torch.autocast(route.device, layer.dtype, enabled=layer.autocast):
        with route.forced(layer.training), guards.around_allocations():
            our_output = fused(ours)
        their_output = pytorch(theirs)
        with torch.no_grad():
            y = convolve(arguments, arguments["input"], arguments["weight"], arguments["bias"])
    for memory_format in (torch.contiguous_format, torch.channels_last)[: 1 + (y.dim() == 4)]:
        if y.is_contiguous(memory_format=memory_format):
            assert our_output.is_contiguous(memory_format=memory_format), "not conv2d's format"

    exact = formulas(exactly)
    sizes = forward_sizes(exactly, exact)
    rounding = ROUNDING[our_output.dtype]
    results = {"output": (our_output, their_output, exact.output)}
    for name in STATE[:2]:
        if ours[name] is not None:
            results[name] = (ours[name], theirs[name], exactly[name])
    if ours["num_batches_tracked"] is not None:
        assert ours["num_batches_tracked"] == exactly["num_batches_tracked"]

    if leaves(ours):
        # Near a kink the mask may fall either way, so no gradient arrives there.
        grad_output = torch.randn_like(their_output) * gradient_scale
        margin = 4 * rounding * sizes.z.view(exact.per_channel)
        for kink in KINKS.get(type(layer.activation), []):
            grad_output[(exact.z - kink).abs() < margin] = 0
        arranged = arrange(grad_output, layer.other_layout or layer.layout)
        arranged = guards.copy(arranged, layer.misalignment)
        with guards.around_allocations():
            our_gradients = differentiate(our_output, list(leaves(ours).values()), arranged)
        gradients = zip(
            our_gradients,
            torch.autograd.grad(their_output, list(leaves(theirs).values()), grad_output),
            torch.autograd.grad(exact.output, list(leaves(exactly).values()), grad_output.double()),
            strict=True,
        )
        results.update(zip(leaves(ours), gradients, strict=True))
        sizes.of.update(gradient_sizes(exactly, exact, sizes, grad_output.double()))

    for name, triple in results.items():
        assert_within_tolerance(name, *triple, sizes.of[name], rounding)
    guards.assert_intact()
    return {name: triple[0].detach() for name, triple in results.items()}
