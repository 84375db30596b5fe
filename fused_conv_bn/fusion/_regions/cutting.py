"""Cuts consecutive members into segments.

Each segment costs the host a call, and nothing is fused across a cut. But a segment holds its
inputs, results and arenas all at once, and none of its gradients is ready before all are. So a
segment grows until it would raise the peak of memory, or keep gradients waiting.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from fused_conv_bn.fusion._regions.region import Region

# Outputs of so many bytes take the GPU as long as a call takes the host.
_INFERENCE_BYTES = 64 << 20
# Backward has the gradients of so many of a block's images at once, at worst of its largest.
_GRADIENT_IMAGES = 4
# By how much training's peak may rise: a share of all outputs' bytes, and a least amount.
_SHARES_OF_BYTES, _LEAST_BYTES = 50, 8 << 20
# The last segment has a share of the members. An earlier one has a multiple of all that follow it,
# whose gradients are on their way to other processes by then.
_SHARES_OF_MEMBERS, _LEAST_MEMBERS, _GROWTH = 4, 8, 2
# A long block with most of the gradients, such as all of a U-Net, is halved if they are so large.
_LONG_BLOCK, _LARGE_GRADIENTS = 16, 32 << 20
# Wide values have the most to gain from fusion. So a cut waits so many members for a narrow one.
_NEARBY = 3


class Facts(NamedTuple):
    image_bytes: Mapping[int, int]  # Of each image that the members read or write.
    gradient_bytes: Mapping[int, int]  # Of each member's parameters.
    trains: bool
    absorbed: Set[int]  # Members that a later one may compute or hold, so that they take no memory.
    overwriting: Set[int]  # Members that are the last to read their residual, an earlier output.


def segments(region: Region, members: range, facts: Facts) -> Iterable[range]:
    """There must be members."""
    return (_for_training if facts.trains else _for_inference)(region, members, facts)


def _sums(members: range, of_member: Callable[[int], int]) -> dict[int, int]:
    """For each index, of the members before it."""
    return dict(enumerate(itertools.accumulate(map(of_member, members), initial=0), members.start))


def _for_inference(region: Region, members: range, facts: Facts) -> list[range]:
    def output(index: int) -> int:
        return facts.image_bytes[region.output_of(index)]

    changes = dict.fromkeys(range(members.start, members.stop + 1), 0)
    for id, size in facts.image_bytes.items():
        first = max(id - region.inputs, members.start)
        changes[first] += size
        changes[min(region.last_use.get(id, first) + 1, members.stop)] -= size
    alive = dict(zip(changes, itertools.accumulate(changes.values()), strict=True))
    peak, written = max(alive.values()), _sums(members, output)

    busiest: dict[int, int] = {}  # The most that is alive in each segment, by its stop.

    def is_full(index: int, stop: int) -> bool:
        busiest[stop] = max(busiest.get(stop, alive[stop - 1]), alive[index])
        held = alive[index] - output(index) + busiest[stop] + output(stop - 1)
        is_long = written[stop] - written[index] > _INFERENCE_BYTES
        return is_long and held > peak and index not in facts.absorbed

    def fits(whole: range) -> bool:
        """Uncut, where outputs take the place of residuals."""
        inner = (alive[index] - output(index) * (index in facts.overwriting) for index in whole)
        return alive[whole.start] - output(whole.start) + max(inner) + output(whole[-1]) <= peak

    wholes = _with_one_exit(region, members, lambda *_: False)
    return [
        cut
        for whole in wholes
        for cut in ([whole] if fits(whole) else _with_one_exit(region, whole, is_full))
    ]


def _middle_of_long_block(
    region: Region, members: range, facts: Facts, gradients: Mapping[int, int]
) -> int | None:
    least = max(gradients[members.stop] // 2, _LARGE_GRADIENTS)
    for whole in _with_one_exit(region, members, lambda *_: False):
        for block in _blocks(region, whole, facts):
            before, own = gradients[block.start], gradients[block.stop] - gradients[block.start]
            if len(block) > _LONG_BLOCK and own > least:
                return next(i for i in block if gradients[i + 1] - before > own // 2) - 1
    return None


def _for_training(region: Region, members: range, facts: Facts) -> Iterator[range]:
    def output(index: int) -> int:
        return facts.image_bytes[region.output_of(index)]

    written = _sums(members, output)
    gradients = _sums(members, facts.gradient_bytes.__getitem__)
    middle = _middle_of_long_block(region, members, facts, gradients)
    wholes = _with_one_exit(region, members, lambda index, _: index == middle)

    def scratch(block: range) -> int:
        ids = {region.members[index].images[0] for index in block}
        ids.update(map(region.output_of, block))
        return sum(heapq.nlargest(_GRADIENT_IMAGES, map(facts.image_bytes.__getitem__, ids)))

    def memory(start: int, stop: int, scratch: int) -> int:
        """During a segment's backward, less a constant."""
        return written[stop] - gradients[start] + scratch

    blocks = [{each: scratch(each) for each in _blocks(region, whole, facts)} for whole in wholes]
    # No cut avoids the last block's memory, nor that of any block's output.
    unavoidable = max(
        memory(
            block.start,
            block.stop,
            size if block.stop == members.stop else _GRADIENT_IMAGES * output(block[-1]),
        )
        for each in blocks
        for block, size in each.items()
    )
    most_memory = unavoidable + max(written[members.stop] // _SHARES_OF_BYTES, _LEAST_BYTES)
    last_members = max(len(members) // _SHARES_OF_MEMBERS, _LEAST_MEMBERS)

    for whole, sizes in zip(wholes, blocks, strict=True):
        found, stop, inside = [], whole.stop, 0
        for block, size in reversed(sizes.items()):
            inside = max(inside, size)
            enough = max(last_members, _GROWTH * (members.stop - stop))
            is_late = stop - block.stop >= enough and 2 * (block.stop - whole.start) >= enough
            is_full = block.stop < stop and memory(block.start, stop, inside) > most_memory
            if is_late or is_full:
                found.append(range(block.stop, stop))
                stop, inside = block.stop, size
        yield from (range(whole.start, stop), *reversed(found))


def _blocks(region: Region, members: range, facts: Facts) -> list[range]:
    """The finest cut. Where a second output crossed it, autograd would add up its gradients."""
    crossing, reach = {}, 0
    for index in members:
        if reach <= index:
            crossing[index + 1] = facts.image_bytes[region.output_of(index)]
        reach = max(reach, region.last_use.get(region.output_of(index), 0))
    stops = [
        stop
        for stop, size in crossing.items()
        if all(size < 2 * crossing.get(stop + n, size) for n in range(1, _NEARBY + 1))
    ]
    return list(itertools.starmap(range, itertools.pairwise([members.start, *stops])))


def _with_one_exit(
    region: Region, members: range, is_full: Callable[[int, int], bool]
) -> list[range]:
    """In each, all members feed the last. With a second exit that gets no gradient, parameters
    would get zeros where PyTorch gives None. ``is_full`` says whether a segment that has grown
    back from its stop has no room for the member at an index.
    """
    found, stop = [], members.stop
    for index in reversed(members[:-1]):
        is_read_later = region.last_use.get(region.output_of(index), stop) >= stop
        if is_read_later or region.members[index].escapes or is_full(index, stop):
            found.append(range(index + 1, stop))
            stop = index + 1
    return [range(members.start, stop), *reversed(found)]
