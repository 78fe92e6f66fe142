"""JSON Lines. Each line keeps its bytes, and gains members before its closing brace.

A JSON object as a row of cells, with no number rounded.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from phcsyncd.answers import NO_TIME
from phcsyncd.columns import Column
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Batch, Reject, Shape, TableFormat, Wanted
from phcsyncd.formats.fields import AXIS_SUFFIX, Added, Addition, Field, Kind, has_blanks
from phcsyncd.formats.input_file import BOM, InputFile, split_lines
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    Doubt,
    NoSuchColumn,
    as_named,
    find_column,
    loosely,
    parse_cells,
)


class _Number(str):
    """As it was written."""


def flattened(text: str) -> dict[str, str | None]:
    """Nested objects' members get dotted names, as --column has them. An array stays JSON."""
    cells: dict[str, str | None] = {}
    try:
        entry = json.loads(text, parse_int=_Number, parse_float=_Number, strict=False)
        _add(cells, "", entry)
    except RecursionError:
        raise Error("an object is nested too deeply to be a row; keep it as JSON Lines") from None
    return cells


def _add(cells: dict[str, str | None], prefix: str, entry: dict[str, Any]) -> None:
    for key, value in entry.items():
        name = prefix + _encodable(key)
        if isinstance(value, dict):
            _add(cells, name + ".", value)
        elif isinstance(value, str):
            cells[name] = _encodable(str(value))
        else:
            cells[name] = None if value is None else _as_json(value)


def _as_json(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(_as_json, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(k)}:{_as_json(v)}" for k, v in value.items()) + "}"
    return value if isinstance(value, _Number) else json.dumps(value)


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


_SUFFIXES = (".jsonl", ".ndjson")
_MISSING = object()
_REPEATED = Doubt("its key comes twice, with different values; keep one")
#: A table's title may begin with a bracket too, as in "[2026-01-31] run 7".
_ARRAY = re.compile(rb'\[\s*(\{|\]\s*\Z|"?[0-9]+"?\s*(,|\]\s*\Z))')
_CURE = "write one whole object on each line, as `jq -c {}` does (before 1.7 it rounds stamps)"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry = dict(pairs)
    if len(entry) < len(pairs):
        entry.update([(key, _REPEATED) for key, value in pairs if value != entry[key]])
    return entry


# Numbers stay text, so that none is rounded on the way in.
_decode = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=str, parse_float=str, parse_constant=str, strict=False
).decode


class _Lines:
    def __init__(self, file: InputFile, wanted: Wanted, reject: Reject) -> None:
        self._file, self._reject, self._labels = file, reject, wanted.labels
        self._addition, self._is_rendered = wanted.addition, wanted.is_rendered
        self._wanted = list(dict.fromkeys(wanted.columns or [DEFAULT_COLUMN]))
        self._unseen = {*self._wanted, *self._labels}
        #: Until an object shows which names the columns have.
        self._undecided = wanted if wanted.other_names else None
        added = self._addition.names(self._wanted) if wanted.is_written else []
        # Like 1.0.0, know a converted line by its time alone.
        self._refused = added if self._addition.stem else added[:: len(self._addition.names([""]))]
        self._first_keys: list[str] | None = None
        self._bad_lines = 0

    def batches(self) -> Iterator[Batch]:
        if _ARRAY.match(self._file.opening):
            raise Error(f"{self._file.name} is one JSON array; " + _CURE.format("'.[]'"))
        spelling = "JSON Lines" + f" in {self._file.encoding.name}" * self._is_rendered
        shape, columns = (
            Shape((), tuple(self._wanted), spelling),
            [Column.empty()] * len(self._wanted),
        )
        yield Batch(columns, lambda _: b"", fields=list, is_head=True, shape=shape)
        number = 1
        for text in self._file.texts():
            lines = split_lines(text)
            yield self._batch(lines, number)
            number += len(lines)
        if self._first_keys is None and self._bad_lines:
            raise Error(f"{self._file.name} is not JSON Lines; " + _CURE.format("."))
        if self._first_keys is not None and self._unseen:
            raise NoSuchColumn(self._file.name, sorted(self._unseen), self._first_keys)

    def _batch(self, lines: list[str], first_number: int) -> Batch:
        cells: list[list[str | Doubt]] = [[] for _ in self._wanted]
        labels: list[list[str]] = [[] for _ in self._labels]
        places, texts = [], []
        for i, line in enumerate(lines):
            text = line if line.isascii() else self._file.readable(line).removeprefix(BOM)
            entry = _parse(text)
            if entry is not None:
                self._check_keys(entry)
                places.append(i)
                texts.append(text)
                for label, name in zip(labels, self._labels, strict=True):
                    label.append(cell if isinstance(cell := self._cell(entry, name), str) else "")
                for column, name in zip(cells, self._wanted, strict=True):
                    column.append(self._cell(entry, name))
            elif text.strip():
                self._bad_lines += 1
                fate = "as it is" if self._is_rendered else "out"
                reason = f"line {first_number + i} is not a JSON object, and was left {fate}"
                self._reject(reason, len(cells))

        def render(added: Sequence[Added]) -> bytes:
            for stem, each in zip(self._addition.stems(self._wanted), added, strict=True):
                for i, members in zip(places, members_of(self._addition, stem, each), strict=True):
                    lines[i] = _extend(lines[i], members)
            return self._file.encode("".join(lines))

        def where(row: int) -> str:
            return f"line {first_number + places[row]}"

        columns = [parse_cells(column, where) for column in cells]
        return Batch(columns, render, labels, partial(self._fields, texts))

    def _check_keys(self, entry: dict[str, Any]) -> None:
        if self._first_keys is None:
            self._first_keys = list(entry)
        for name in self._refused:
            if name in entry:
                raise self._addition.refusal(self._file.name, name)
        if self._undecided and (names := as_named(self._undecided, list(entry), self._file.name)):
            self._unseen = self._unseen.difference(self._wanted).union(names)
            self._wanted, self._undecided = list(names), None

    def _fields(self, texts: list[str]) -> list[Field]:
        rows = list(map(flattened, texts))
        stamps = set(map(loosely, self._wanted))

        def field(name: str) -> Field:
            kind = Kind.UNKNOWN_STAMPS if loosely(name) in stamps else Kind.UNKNOWN
            return Field(name, kind, lambda: [row.get(name) for row in rows])

        return list(map(field, {name: None for row in rows for name in row}))

    def _cell(self, entry: dict[str, Any], name: str) -> str | Doubt:
        value = self._member(entry, name)
        if value is _MISSING:
            return ""
        self._unseen.discard(name)
        if isinstance(value, str) or value is _REPEATED:
            return value
        if isinstance(value, bool):
            return json.dumps(value)
        return "" if value is None else type(value).__name__

    def _member(self, entry: Any, path: str) -> Any:
        """A dotted name leads into nested objects."""
        if not isinstance(entry, dict):
            return entry if entry is _REPEATED else _MISSING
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


def members_of(addition: Addition, stem: str, added: Added) -> list[str]:
    """A time is a string, as on the socket: many JSON readers would round the number."""
    *keys, status_key = (_key(stem + suffix) for suffix in addition.suffixes)
    forms = ['"%d"' if i < addition.long_numbers else "%d" for i in range(len(keys))]

    def template(blanks: tuple[bool, ...]) -> str:
        cells = (
            "null%.0s" if is_blank else form for is_blank, form in zip(blanks, forms, strict=True)
        )
        members = [*map("{}:{}".format, keys, cells), f'{status_key}:"%s"']
        if addition.has_axis:
            members.append(f"{_key(stem + AXIS_SUFFIX)}:" + ("null%.0s" if blanks[0] else '"%s"'))
        return ",".join(members)

    whole, with_blanks = template((False,) * len(keys)), cache(template)
    texts = [map(addition.words.__getitem__, added.status)]
    if addition.has_axis:
        texts.append(map(added.axes.__getitem__, added.axis_codes))
    rows = zip(*added.numbers, *texts, strict=True)
    if not any(map(has_blanks, added.numbers)):
        return list(map(whole.__mod__, rows))

    def with_nulls(row: tuple[Any, ...]) -> str:
        return with_blanks(tuple(NO_TIME in (row[0], n) for n in row[: len(keys)])) % row

    return [with_nulls(row) if NO_TIME in row else whole % row for row in rows]


def _key(name: str) -> str:
    """Spell a member's name for a template of the % operator."""
    return json.dumps(name).replace("%", "%%")


def _extend(line: str, members: str) -> str:
    end = line.rindex("}")
    comma = "" if line[:end].rstrip().endswith("{") else ","
    return f"{line[:end]}{comma}{members}{line[end:]}"


def _recognises(file: InputFile) -> bool:
    is_json = file.opening.startswith(b"{") or bool(_ARRAY.match(file.opening))
    return is_json or file.suffix in _SUFFIXES


JSONL = TableFormat(
    "jsonl",
    _recognises,
    lambda *given: _Lines(*given).batches(),
    is_text=True,
    renders_as=lambda file, suffix: suffix in (*_SUFFIXES, ".json"),
)
