"""JSON Lines. Each line keeps its bytes, and gains members before its closing brace."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.columns import WORDS
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Batch, Reject, TableFormat, Wanted
from phcsyncd.formats.input_file import InputFile, split_lines
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    SUFFIXES,
    TIME_SUFFIX,
    NoSuchColumn,
    already_converted,
    find_column,
    parse_cells,
)

# Numbers stay text, so that none is rounded on the way in.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False).decode
_MISSING = object()


class _Lines:
    def __init__(self, file: InputFile, wanted: Wanted, reject: Reject) -> None:
        self._file, self._reject, self._is_rendered = file, reject, wanted.is_rendered
        self._wanted = list(dict.fromkeys(wanted.columns or [DEFAULT_COLUMN]))
        self._unseen = set(self._wanted)
        self._first_keys: list[str] | None = None
        self._bad_lines = 0

    def batches(self) -> Iterator[Batch]:
        number = 1
        for text in self._file.texts():
            lines = split_lines(text)
            yield self._batch(lines, number)
            number += len(lines)
        if self._first_keys is None and self._bad_lines:
            raise Error(f"{self._file.name} is not JSON Lines: write one whole object on each line")
        if self._first_keys is not None and self._unseen:
            raise NoSuchColumn(self._file.name, sorted(self._unseen), self._first_keys)

    def _batch(self, lines: list[str], first_number: int) -> Batch:
        cells: list[list[str]] = [[] for _ in self._wanted]
        places = []
        for i, line in enumerate(lines):
            entry = _parse(line if line.isascii() else self._file.readable(line))
            if entry is not None:
                self._first_keys = list(entry) if self._first_keys is None else self._first_keys
                places.append(i)
                for column, name in zip(cells, self._wanted, strict=True):
                    column.append(self._cell(entry, name))
            elif line.strip():
                self._bad_lines += 1
                text = f"line {first_number + i} is not a JSON object, and was left as it is"
                self._reject(text, len(cells))

        def render(answers: Sequence[Times]) -> bytes:
            for name, times in zip(self._wanted, answers, strict=True):
                keys = [json.dumps(name + suffix) for suffix in SUFFIXES]
                for i, *answer in zip(
                    places, times.time_ns, times.bound_ns, times.status, strict=True
                ):
                    lines[i] = _extend(lines[i], keys, *answer)
            return self._file.encode("".join(lines))

        def where(row: int) -> str:
            return f"line {first_number + places[row]}"

        return Batch([parse_cells(column, where) for column in cells], render)

    def _cell(self, entry: dict[str, Any], name: str) -> str:
        if self._is_rendered and name + TIME_SUFFIX in entry:
            raise already_converted(self._file.name, name + TIME_SUFFIX)
        value = self._member(entry, name)
        if value is _MISSING:
            return ""
        self._unseen.discard(name)
        return "" if value is None else value if isinstance(value, str) else type(value).__name__

    def _member(self, entry: Any, path: str) -> Any:
        """A dotted name leads into nested objects."""
        if not isinstance(entry, dict):
            return _MISSING
        if path in entry:
            return entry[path]
        keys = list(entry)
        if (i := find_column(path, keys, self._file.name)) is not None:
            return entry[keys[i]]
        outer, dot, inner = path.partition(".")
        return self._member(self._member(entry, outer), inner) if dot else _MISSING


def _parse(line: str) -> dict[str, Any] | None:
    try:
        entry = _decode(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


def _extend(line: str, keys: list[str], time_ns: int, bound_ns: int, status: int) -> str:
    """The time is a string, as on the socket: many JSON readers would round the number."""
    end = line.rindex("}")
    comma = "" if line[:end].strip() == "{" else ","
    time, bound = ("null", "null") if time_ns == NO_TIME else (f'"{time_ns}"', bound_ns)
    time_key, bound_key, status_key = keys
    members = f'{time_key}:{time},{bound_key}:{bound},{status_key}:"{WORDS[status]}"'
    return f"{line[:end]}{comma}{members}{line[end:]}"


def _recognises(file: InputFile) -> bool:
    start = file.head[len(file.encoding.bom) :].replace(b"\0", b"").lstrip()
    return start.startswith(b"{") or file.suffix in (".jsonl", ".ndjson")


JSONL = TableFormat("jsonl", _recognises, lambda *given: _Lines(*given).batches(), is_text=True)
