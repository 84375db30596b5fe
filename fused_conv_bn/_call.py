"""One call's arguments, as every layer of the package passes them on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from fused_conv_bn._activations import Activation

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Size = int | Sequence[int]
Pair = tuple[int, int]
Sizes = tuple[int, ...]  # One for each axis of the image.


class Call(NamedTuple):
    """The arguments of ``forward``. With no ``weight``, there is no convolution."""

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    bn_weight: Tensor | None
    bn_bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    eps: float
    scale: float | Tensor
    training: bool
    momentum: float | None
    stride: Size
    padding: Size | str
    dilation: Size
    groups: int
    activation: Activation
    residual: Tensor | None
    residual_after_activation: bool
    num_batches_tracked: Tensor | None
    process_group: "ProcessGroup | None"
    slopes: Tensor | None = None  # PReLU's weight.
    # Only a region has layers with no BatchNorm, or with a transposed convolution.
    normalizes: bool = True
    output_padding: Size | None = None

    def channel_vectors(self) -> dict[str, Tensor]:
        """The tensors with an entry for each channel that were given, by name."""
        names = ("bias", "bn_weight", "bn_bias", "running_mean", "running_var")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def tensors(self) -> list[Tensor]:
        return [value for value in self if isinstance(value, Tensor)]


class Geometry(NamedTuple):
    """A convolution's options."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    extra_padding: Sizes  # What the far side has more than `padding`.
    is_transposed: bool = False


def sides(extra_padding: Sizes) -> list[int]:
    """As ``F.pad`` takes it."""
    return [side for extra in reversed(extra_padding) for side in (0, extra)]
