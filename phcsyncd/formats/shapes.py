"""Checks that tables can follow each other in one output."""

from collections.abc import Iterator

from phcsyncd.errors import Error
from phcsyncd.formats.codec import Shape


class OneShape:
    def __init__(self, cure: str) -> None:
        self._cure = cure
        self._first: tuple[str, Shape] | None = None

    def check(self, name: str, shape: Shape | None) -> None:
        if shape is None:
            return
        first_name, first = self._first = self._first or (name, shape)
        if shape != first:
            facts = zip(_facts(shape), _facts(first), strict=False)
            ours, theirs = next((a, b) for a, b in facts if a != b)
            raise Error(
                f"{name} {ours:.100}, but {first_name} {theirs:.100}; only tables of one shape can "
                f"follow each other, so {self._cure}"
            )


def _facts(shape: Shape) -> Iterator[str]:
    yield f"is {shape.spelling}"
    yield f"has {len(shape.columns)} columns"
    yield from (f"has {name!r} as column {n}" for n, name in enumerate(shape.columns, 1))
    yield from (
        f"has {name!r} as {kind}" for name, kind in zip(shape.columns, shape.types, strict=False)
    )
    yield f"has stamps in {', '.join(shape.stamps)}"
