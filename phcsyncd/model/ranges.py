"""Arithmetic on ranges of times or positions. A range holds its start, and not its end."""

from collections.abc import Iterable, Iterator


def uncovered(
    start: int, end: int, covered: Iterable[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """Yield the parts of a range that lie outside some others, which are sorted by their starts."""
    for since, until in covered:
        if since >= end:
            break
        if start < since:
            yield start, since
        start = max(start, until)
    if start < end:
        yield start, end
