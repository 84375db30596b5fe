"""What a trace fixes of a region, and how each call reads its modules."""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from fused_conv_bn._lookups import Lookups, Reader
from fused_conv_bn._module_state import STATISTICS, TENSORS
from fused_conv_bn._runtime.cache import SignatureCache
from fused_conv_bn.fusion import _channels, _layer, _pools, _squeeze_excite, _upsampling

PARAMETERS = ("weight", "bias")

_WINDOW = ("stride", "padding", "dilation", "groups", "padding_mode")
# All that a description reads of each kind of module, besides its tensors.
_SETTINGS = {
    "conv": _WINDOW,
    "transposed": (*_WINDOW, "output_padding"),
    "prelu": (),
    "upsample": _upsampling.SETTINGS,
    "norm": ("training", "track_running_stats", "eps"),
    "frozen": (),
    **{kind: tuple(names) for kind, names in _pools.SETTINGS.items()},
}
_TENSORS = {
    "conv": PARAMETERS,
    "transposed": PARAMETERS,
    "prelu": ("weight",),
    "norm": (*PARAMETERS, *STATISTICS),
    "frozen": TENSORS,
}


class Member(NamedTuple):
    """It names images by number: first the region's inputs, then each member's output."""

    recipe: (
        _layer.Recipe
        | _squeeze_excite.Recipe
        | _pools.Recipe
        | _channels.Recipe
        | _upsampling.Recipe
    )
    modules: tuple[int | None, ...]  # Places among the region's modules.
    images: tuple[int, ...]  # That it reads.
    escapes: bool  # Code outside the region uses its output.
    needs_no_grad: bool = False

    @property
    def named_after(self) -> int | None:
        """The place of its last module, which for a chain is the BatchNorm."""
        return next((place for place in reversed(self.modules) if place is not None), None)


class Memo:
    """What a region's plans share that differ only in its inputs. Images of new sizes soon shrink
    to known ones, so most of a plan has been made before.
    """

    def __init__(self) -> None:
        self.descriptions: dict[Hashable, Any] = {}
        self.programs = weakref.WeakValueDictionary[Hashable, Any]()


class Region:
    """Equal blocks, and a model's copies, share one. So it holds nothing of any module.

    A call has a list of values: the images, a place for each member's random draw, and then the
    modules' tensors.
    """

    def __init__(self, inputs: int, kinds: Sequence[str], members: Sequence[Member]) -> None:
        """``kinds`` has one for each module: a key of _SETTINGS."""
        self.inputs, self.kinds, self.members = inputs, tuple(kinds), tuple(members)
        self.cache = SignatureCache[Any](len(members))
        self.memos = SignatureCache[Memo](len(members), is_exact=True)

        # For each image that a member reads, the last that does.
        self.last_use: dict[int, int] = {}
        for index, member in enumerate(members):
            self.last_use.update(dict.fromkeys(member.images, index))

        norms = [place for place, kind in enumerate(kinds) if kind == "norm"]
        self.momentum_index: dict[int | None, int] = {place: n for n, place in enumerate(norms)}
        tensors = [(at, name) for at, kind in enumerate(kinds) for name in _TENSORS.get(kind, ())]
        # Of each tensor, by its module's place and its name.
        self.numbers: dict[tuple[int | None, str], int] = {
            key: n for n, key in enumerate(tensors, inputs + 2 * len(members))
        }

    def __repr__(self) -> str:
        return f"Region({self.inputs}, {self.kinds}, {self.members})"

    def output_of(self, index: int) -> int:
        return self.inputs + index

    def draw_of(self, index: int) -> int:
        return self.inputs + len(self.members) + index

    @functools.cached_property
    def read(self) -> Reader:
        """From the modules to the values after the inputs, the tensors' types, the settings, the
        momenta, and the tensors that are not None.
        """
        lookups = Lookups(len(self.kinds))
        add, constant = lookups.add, lookups.constant
        tensors, settings, momenta = [], [], []
        for module, kind in enumerate(self.kinds):
            for name in _TENSORS.get(kind, ()):
                holder = "_buffers" if kind == "frozen" or name in STATISTICS else "_parameters"
                entry = add("attribute", module, constant(holder)), constant(name)
                # A tool may have made it a plain attribute.
                is_frozen = kind == "frozen"
                tensors.append(add("item", *entry) if is_frozen else add("member", *entry, module))
            settings += [add("attribute", module, constant(name)) for name in _SETTINGS[kind]]
            if kind == "norm":  # It may change on every step, so it is no part of a signature.
                momenta.append(add("attribute", module, constant("momentum")))
        values = [*[constant(None)] * (2 * len(self.members)), *tensors]
        types = [add("type", each) for each in tensors]
        return lookups.reader(values, types, settings, momenta, present=tensors)
