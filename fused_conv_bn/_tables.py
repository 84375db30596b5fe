"""Lays rows of text out in columns."""

from collections.abc import Collection, Sequence


def lines(
    header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[int] = ()
) -> list[str]:
    """The columns at the positions ``numeric`` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    if len(header) - 1 not in numeric:  # A long remark does not stretch the rule.
        widths[-1] = len(header[-1])
    aligns = [str.rjust if at in numeric else str.ljust for at in range(len(header))]
    return [
        "  ".join(
            align(text, width) for align, text, width in zip(aligns, row, widths, strict=True)
        ).rstrip()
        for row in (header, ["-" * width for width in widths], *rows)
    ]
