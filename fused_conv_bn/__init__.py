"""``activation(scale * batch_norm(conv2d(x)) + residual)`` in as few passes as it can take."""

from fused_conv_bn import _support

with _support.checked_import():
    from fused_conv_bn._comparing import compare
    from fused_conv_bn.functional import batch_norm, explain, forward, use_route
    from fused_conv_bn.fusion import fuse, report, unfuse
    from fused_conv_bn.modules import ConvBatchNorm1d, ConvBatchNorm2d, ConvBatchNorm3d

__all__ = [
    "ConvBatchNorm1d",
    "ConvBatchNorm2d",
    "ConvBatchNorm3d",
    "batch_norm",
    "compare",
    "explain",
    "forward",
    "fuse",
    "report",
    "unfuse",
    "use_route",
]
__version__ = "0.1.0"
