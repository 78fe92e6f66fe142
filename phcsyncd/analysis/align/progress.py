"""How long work says how far it has come."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

_T = TypeVar("_T")


class Progress(Protocol):
    def __call__(self, items: Sequence[_T], what: str, /) -> Iterable[_T]: ...


def unseen(items: Sequence[_T], what: str, /) -> Iterable[_T]:
    return items
