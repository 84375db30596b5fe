"""Each BatchNorm pass, as a share of the copy bandwidth."""

import torch

import fused_conv_bn
from benchmarks.driver import Row
from benchmarks.layer import NCHW, NHWC
from benchmarks.run import Run
from benchmarks.timing import columns, copy_bandwidth
from fused_conv_bn._comparing.timing import kernel_spans

# (size in bfloat16, activation, residual). In float32 the batch is half as large.
TENSORS = [
    ((256, 64, 112, 112), "relu", False),
    ((256, 256, 56, 56), "relu", True),
    ((256, 144, 56, 56), "silu", False),
    ((256, 96, 56, 56), "hardswish", False),
    ((256, 128, 40, 40), None, False),
    ((256, 1024, 14, 14), "relu", True),
    ((512, 2048, 7, 7), "relu", False),
    ((32, 512, 65, 65), "relu", False),
]


def measure(
    size: tuple[int, ...],
    activation: str | None,
    has_residual: bool,
    dtype: torch.dtype,
    channels_last: bool,
) -> Row:
    layout = NHWC if channels_last else NCHW
    size = (size[0] * 2 // dtype.itemsize, *size[1:])
    input = torch.randn(size, device="cuda", dtype=dtype).to(memory_format=layout)
    residual = torch.randn_like(input) if has_residual else None
    weight, bias = torch.randn(2, size[1], device="cuda").unbind()
    leaves = [t.requires_grad_() for t in (input, weight, bias, residual) if t is not None]
    grad_output, unrelated = torch.randn_like(input), torch.rand(1 << 25, device="cuda")

    def step() -> None:
        # Reading another tensor empties the L2 cache, of the last writer's debts too.
        unrelated.max()
        output = fused_conv_bn.batch_norm(
            input, None, None, weight, bias, True, activation=activation, residual=residual
        )
        unrelated.max()
        torch.autograd.grad(output, leaves, grad_output)

    spans = kernel_spans(step, 8)
    # Behind a ReLU, the pass for the sums writes the residual's gradient.
    tensors = {"moments": 1, "apply": 2 + has_residual, "sums": 2 + has_residual, "gradient": 3}
    row: Row = {
        "tensor": f"{'x'.join(map(str, size))} {activation or ''}{' +r' * has_residual}",
        "dtype": str(dtype).removeprefix("torch."),
        "layout": "NHWC" if channels_last else "NCHW",
        "MB": input.nbytes / 1e6,
    }
    shares = {}
    for name, count in tensors.items():
        (times,) = (times for kernel, times in spans.items() if f"::{name}_kernel" in kernel)
        shares[name] = [100 * count * input.nbytes / copy_bandwidth() / time for time in times]
    return row | columns(shares)


def run(run: Run) -> None:
    cases = [
        (*tensor, dtype, channels_last)
        for dtype in (torch.bfloat16, torch.float32)
        for channels_last in (True, False)
        for tensor in TENSORS
    ]
    run.measure("passes", "BatchNorm passes; per cent of the copy bandwidth", measure, cases)
