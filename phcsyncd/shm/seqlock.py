"""The seqlock that protects both kinds of shared file: a clock's timeline, and the UTC file.

Each file has a header and two copies of its state. The low bit of the header's `sequence` selects
the current copy. The file's only writer fills the other copy and then increments `sequence`. A
reader loads `sequence`, reads the current copy, and starts again if `sequence` has changed.

An ordinary seqlock has one copy, so its readers spin while a write is in progress. With two, a
writer that is preempted or killed in mid-update blocks nobody, and its successor has nothing to
repair.

Python has no atomics or fences, so the stores and loads are in native/publish.c.
docs/shared-memory.md has the argument for the memory ordering.
"""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from phcsyncd import native

if TYPE_CHECKING:
    from array import array
    from mmap import mmap

WORD = struct.Struct("<Q")
#: Every header has these two words at the same offsets.
SEQUENCE_OFFSET = 64
RETIRED_OFFSET = 72

HeaderT = TypeVar("HeaderT", bound=NamedTuple)


class SeqlockFormat(Generic[HeaderT]):
    """One kind of shared file: how its header is packed, and where its state is written."""

    def __init__(
        self,
        header_type: type[HeaderT],
        header_struct: struct.Struct,
        state_offset: int,
        state_bytes: int,
        text_fields: tuple[str, ...],
        variable_fields: tuple[str, ...],
    ) -> None:
        """Describe a format by its header's fields.

        `text_fields` are padded with NULs. `variable_fields` may have any value in a file that a
        new writer adopts; all the others must be what that writer would have written itself.
        """
        self.header_struct, self._header_type = header_struct, header_type
        self._state_offset, self._state_bytes = state_offset, state_bytes
        names = header_type._fields
        self._text_indexes = [names.index(name) for name in text_fields]
        self._fixed_indexes = [i for i, name in enumerate(names) if name not in variable_fields]

    def unpack_header(self, data: bytes) -> HeaderT:
        """Decode the header at the start of `data`, and strip the padding from its text."""
        values = list(self.header_struct.unpack_from(data))
        for i in self._text_indexes:
            values[i] = values[i].rstrip(b"\0")
        return self._header_type._make(values)

    def is_compatible(self, found: HeaderT, wanted: HeaderT) -> bool:
        """Return whether a writer that wants one header can continue a file that has another."""
        return all(found[i] == wanted[i] for i in self._fixed_indexes)

    def copy_offset(self, sequence: int) -> int:
        """Return where the writer keeps the copy of the state that `sequence` selects."""
        return self._state_offset + sequence % 2 * self._state_bytes

    def publish(
        self, memories: "Sequence[mmap]", parts: "Sequence[tuple[int, bytes | array[int]]]"
    ) -> None:
        """In each file, write a new state to the copy that is not in use, and make that current.

        Each part is an offset within the state, and the data to store there. A reader that sees the
        new sequence also sees every earlier store.
        """
        native.publish_state(memories, self._state_offset, self._state_bytes, parts)


def read_state(memory: "mmap", state_offset: int, state_bytes: int, size: int) -> bytes:
    """Return the first `size` bytes of the current state, retrying until no update intervenes.

    `state_offset` and `state_bytes` come from the file's header. Raises ValueError if they point
    outside the file. A timeline's state must be read together with its ring, which
    `native.Timeline.snapshot` does in C by the same protocol.
    """
    while True:
        sequence = native.load_words(memory, SEQUENCE_OFFSET, WORD.size)
        offset = state_offset + WORD.unpack(sequence)[0] % 2 * state_bytes
        if offset > len(memory):
            raise ValueError("the state lies outside the file")
        state = native.load_words(memory, offset, size)
        if native.load_words(memory, SEQUENCE_OFFSET, WORD.size) == sequence:
            return state
