"""Cuts consecutive members into segments."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from fused_conv_bn.fusion._regions.region import Region

# A segment holds its input, its output and its arenas all at once. So much takes the GPU as long as
# a call takes the host.
_INFERENCE_BYTES = 64 << 20
# In training, a segment's memory stays whole until its backward has run, and none of its gradients
# is ready before all are. But each segment costs the host a call, and nothing is fused across a
# cut. So the last, whose backward runs at the peak of memory, is small, and an earlier one may be a
# multiple of all that follow it, whose memory is free and whose gradients are on their way by then.
_SHARES_OF_BYTES, _LEAST_BYTES = 100, 8 << 20
_SHARES_OF_MEMBERS, _LEAST_MEMBERS = 4, 8
_GROWTH = 2


def segments(region: Region, members: range, sizes: Sequence[int], trains: bool) -> Iterator[range]:
    """``sizes`` has the bytes of each member's output."""
    totals = dict(enumerate(itertools.accumulate(sizes, initial=0), members.start))

    def size(start: int, stop: int) -> int:
        return totals[stop] - totals[start]

    if not trains:
        yield from _with_one_exit(region, members, size, _INFERENCE_BYTES)
        return
    most_bytes = max(sum(sizes) // _SHARES_OF_BYTES, _LEAST_BYTES)
    most_members = max(len(members) // _SHARES_OF_MEMBERS, _LEAST_MEMBERS)

    def fullness(start: int, stop: int, later: int) -> float:
        """Of a segment that the members from ``later`` on follow."""
        return max(
            size(start, stop) / max(most_bytes, _GROWTH * size(later, members.stop)),
            (stop - start) / max(most_members, _GROWTH * (members.stop - later)),
        )

    for whole in _with_one_exit(region, members, size, math.inf):
        found, stop = [], whole.stop
        for start in reversed(_crossed_by_one(region, whole)):
            if fullness(start, stop, stop) >= 1 and fullness(whole.start, start, stop) >= 0.5:
                found.append(range(start, stop))
                stop = start
        yield from (range(whole.start, stop), *reversed(found))


def _crossed_by_one(region: Region, members: range) -> list[int]:
    """Where a second output crossed a cut, autograd would have to add up its gradients."""
    starts, reach = [], 0
    for index in members[:-1]:
        if reach <= index:
            starts.append(index + 1)
        reach = max(reach, region.last_use[region.output_of(index)])
    return starts


def _with_one_exit(
    region: Region, members: range, size: Callable[[int, int], int], most_bytes: float
) -> list[range]:
    """In each, all members feed the last. With a second exit that gets no gradient, parameters
    would get zeros where PyTorch gives None.
    """
    found, stop = [], members.stop
    for index in reversed(members[:-1]):
        is_read_later = region.last_use.get(region.output_of(index), stop) >= stop
        # The next layer may convolve its shortcut itself, which then takes no memory.
        is_shortcut = region.members[index + 1].residual == region.output_of(index)
        is_full = size(index, stop) > most_bytes and not is_shortcut
        if is_read_later or region.members[index].escapes or is_full:
            found.append(range(index + 1, stop))
            stop = index + 1
    return [range(members.start, stop), *reversed(found)] if members else []
