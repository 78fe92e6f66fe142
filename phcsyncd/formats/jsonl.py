"""JSON Lines. Each line keeps its bytes, and gains members before its closing brace."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.errors import Error
from phcsyncd.formats.converter import WORDS, Tally
from phcsyncd.formats.source import Source, readable, split_lines
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    SUFFIXES,
    Batch,
    NoSuchColumn,
    already_converted,
    find_column,
)

# Numbers stay text, so that none is rounded on the way in.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False).decode
_MISSING = object()


class JsonLines:
    def __init__(self, source: Source, wanted: Sequence[str], tally: Tally, extend: bool) -> None:
        self._source, self._tally, self._extend = source, tally, extend
        self._wanted = list(dict.fromkeys(wanted or [DEFAULT_COLUMN]))
        self._unseen = set(self._wanted)
        self._first_keys: list[str] | None = None
        self._bad_lines = 0

    def batches(self) -> Iterator[Batch]:
        number = 1
        for text in self._source.texts():
            lines = split_lines(text)
            yield self._batch(lines, number)
            number += len(lines)
        if self._first_keys is None and self._bad_lines:
            raise Error(
                f"{self._source.name} is not JSON Lines: write one whole object on each line"
            )
        if self._first_keys is not None and self._unseen:
            raise NoSuchColumn(self._source.name, sorted(self._unseen), self._first_keys)

    def _batch(self, lines: list[str], first_number: int) -> Batch:
        cells: list[list[str]] = [[] for _ in self._wanted]
        places = []
        for i, line in enumerate(lines):
            record = _parse(line)
            if record is not None:
                self._first_keys = list(record) if self._first_keys is None else self._first_keys
                places.append(i)
                for column, name in zip(cells, self._wanted, strict=True):
                    column.append(self._cell(record, name))
            elif line.strip():
                self._bad_lines += 1
                text = f"line {first_number + i} is not a JSON object, and was left as it is"
                self._tally.reject(text, len(cells))

        def render(answers: Sequence[Times]) -> str:
            for name, times in zip(self._wanted, answers, strict=True):
                keys = [json.dumps(name + suffix) for suffix in SUFFIXES]
                for i, *answer in zip(
                    places, times.time_ns, times.bound_ns, times.status, strict=True
                ):
                    lines[i] = _extend(lines[i], keys, *answer)
            return "".join(lines)

        return Batch(cells, lambda i: f"line {first_number + places[i]}", render)

    def _cell(self, record: dict[str, Any], name: str) -> str:
        if self._extend and name + SUFFIXES[0] in record:
            raise already_converted(self._source.name, name + SUFFIXES[0])
        value = self._member(record, name)
        if value is _MISSING:
            return ""
        self._unseen.discard(name)
        text = "" if value is None else value if isinstance(value, str) else type(value).__name__
        return text if text.isascii() else text.encode("utf-8", "replace").decode("latin-1")

    def _member(self, record: Any, path: str) -> Any:
        """A dotted name leads into nested objects."""
        if not isinstance(record, dict):
            return _MISSING
        if path in record:
            return record[path]
        keys = list(record)
        if (i := find_column(path, keys, self._source.name)) is not None:
            return record[keys[i]]
        outer, dot, inner = path.partition(".")
        return self._member(self._member(record, outer), inner) if dot else _MISSING


def _parse(line: str) -> dict[str, Any] | None:
    try:
        record = _decode(line if line.isascii() else readable(line))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _extend(line: str, keys: list[str], time_ns: int, bound_ns: int, status: int) -> str:
    """The time is a string, as on the socket: many JSON readers would round the number."""
    end = line.rindex("}")
    comma = "" if line[:end].strip() == "{" else ","
    time, bound = ("null", "null") if time_ns == NO_TIME else (f'"{time_ns}"', bound_ns)
    members = f'{keys[0]}:{time},{keys[1]}:{bound},{keys[2]}:"{WORDS[status]}"'
    return f"{line[:end]}{comma}{members}{line[end:]}"
