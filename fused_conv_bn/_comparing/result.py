"""What ``compare`` returns, and how it prints."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fused_conv_bn import _tables

_WIDTH, _SHOWN_LAYERS, _SHOWN_OPERATIONS = 96, 10, 5


@dataclass(frozen=True)
class Error:
    """The norm of a tensor's difference from a higher precision over its own norm, at worst."""

    fused: float
    plain: float


@dataclass(frozen=True)
class Speed:
    milliseconds: float
    gpu_milliseconds: float | None
    peak_bytes: int | None
    limit: str


@dataclass(frozen=True)
class Layer:
    name: str
    shape: tuple[int, ...]
    route: str
    reason: str
    milliseconds: float | None


@dataclass(frozen=True)
class Operation:
    name: str
    calls: int
    milliseconds: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """docs/compare.md describes the fields."""

    setting: str
    is_right: bool | None
    verdict: str
    errors: dict[str, Error]
    speeds: dict[str, Speed]
    layers: list[Layer]
    outside: list[Operation]
    advice: list[str]

    def __repr__(self) -> str:
        advice = [line for each in self.advice for line in _wrapped(each, "- ")]
        sections = {
            "Is it right?": self._accuracy(),
            "Is it faster?": self._speed(),
            "What ran?": self._breakdown(),
            "What would help?": advice or ["Nothing that compare knows of."],
        }
        bodies = (textwrap.indent("\n".join(lines), "  ") for lines in sections.values())
        return "\n\n".join([self.setting, *map("{}\n{}".format, sections, bodies)])

    def _accuracy(self) -> Iterator[str]:
        yield from _wrapped(self.verdict)
        rows = [(kind, f"{e.fused:.1e}", f"{e.plain:.1e}") for kind, e in self.errors.items()]
        yield from _table(("relative error", "fused", "plain"), rows, numeric=(1, 2))

    def _speed(self) -> Iterator[str]:
        ours = self.speeds["fused"].milliseconds
        ratios = (
            f"{speed.milliseconds / ours:.2f} times as fast as the {name} one"
            for name, speed in self.speeds.items()
            if name != "fused"
        )
        yield from _wrapped(f"The fused model is {', and '.join(ratios)}.")
        if not self.layers:
            yield "It runs the plain model's operations, so a difference between the two is noise."
        rows = [
            (
                name,
                _figure(speed.milliseconds),
                _figure(speed.gpu_milliseconds),
                "" if speed.peak_bytes is None else f"{speed.peak_bytes / 2**20:,.0f}",
                speed.limit,
            )
            for name, speed in self.speeds.items()
        ]
        header = ("model", "step, ms", "GPU busy, ms", "peak, MiB", "limit")
        yield from _table(header, rows, numeric=(1, 2, 3))

    def _breakdown(self) -> Iterator[str]:
        ours = [layer for layer in self.layers if layer.milliseconds is not None]
        if ours:
            counts = Counter(layer.route for layer in self.layers).most_common()
            routes = ", ".join(f"{count} {route}" for route, count in counts)
            total = sum(layer.milliseconds or 0 for layer in ours)
            text = f"Layers by route: {routes}. They take {total:.2f} ms."
            yield from _wrapped(text + " The slowest:" * (len(ours) > _SHOWN_LAYERS))
        else:
            yield "No layer ran on fused_conv_bn's kernels."
        slowest = sorted(ours, key=lambda layer: -(layer.milliseconds or 0))[:_SHOWN_LAYERS]
        rows = [
            (each.name, "x".join(map(str, each.shape)), each.route, _figure(each.milliseconds))
            for each in slowest
        ]
        yield from _table(("layer", "output", "route", "ms"), rows, numeric=(3,))
        total = sum(operation.milliseconds for operation in self.outside)
        yield from ("", f"PyTorch's own operations take {total:.2f} ms.")
        largest = self.outside[:_SHOWN_OPERATIONS]
        others = [(each.name, str(each.calls), _figure(each.milliseconds)) for each in largest]
        yield from _table(("operation", "calls", "ms"), others, numeric=(1, 2))


def _figure(milliseconds: float | None) -> str:
    return "" if milliseconds is None else f"{milliseconds:.3f}"


def _wrapped(text: str, bullet: str = "") -> list[str]:
    """A file's name stays whole."""
    return textwrap.wrap(
        text, _WIDTH, initial_indent=bullet, subsequent_indent=" " * len(bullet),
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip


def _table(
    header: tuple[str, ...], rows: Sequence[Sequence[str]], numeric: tuple[int, ...]
) -> list[str]:
    return ["", *_tables.lines(header, rows, numeric)] if rows else []
