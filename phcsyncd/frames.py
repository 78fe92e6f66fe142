"""Stamps from a column of Arrow, pandas or Polars, and answers as a table of each.

None of those is imported unless the caller has one of its objects, or asks for one.
"""

import importlib
import json
import sys
from array import array
from collections.abc import Container, Iterable, Mapping
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol

from phcsyncd.errors import Error, InvalidStamp
from phcsyncd.status import STATUS_WORDS, Status

_HAS_TIME = bytes(status <= Status.STEPPED for status in range(256))
_NO_FLOATS = (
    "the column holds floats, which can't hold every stamp exactly; read it as integers that may "
    'be null (in pandas, dtype="UInt64")'
)


class Answers(Protocol):
    @property
    def time_ns(self) -> memoryview: ...
    @property
    def bound_ns(self) -> memoryview: ...
    @property
    def status(self) -> memoryview: ...
    @property
    def epoch(self) -> memoryview: ...


def pyarrow(part: str = "") -> Any:
    try:
        return importlib.import_module("pyarrow" + part)
    except ModuleNotFoundError:
        raise Error(
            "Arrow and Parquet need pyarrow; in phcsyncd's venv `pip install pyarrow`, or in the "
            'source tree `pip install ".[arrow]"`. Debian has none, so there use the wheel'
        ) from None


def stamps_in(column: Any) -> Any:
    """A buffer or a list, with 0 for each null or negative value; None for what is no column."""
    pandas = sys.modules.get("pandas")
    if getattr(column, "columns", None) is not None:
        raise InvalidStamp("that is a whole table; give its column of stamps")
    if pandas and isinstance(
        column, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    ):
        return _from_pandas(column)
    if hasattr(column, "__arrow_c_array__") or hasattr(column, "__arrow_c_stream__"):
        # Without pyarrow, a Polars column can still be read value by value.
        return _from_arrow(column) if find_spec("pyarrow") else None
    return None


def _from_pandas(column: Any) -> Any:
    kind = column.dtype.kind
    if kind == "f":
        raise InvalidStamp(_NO_FLOATS)
    if kind in "mM":
        raise InvalidStamp(
            f'a column of {column.dtype} holds no stamps; cast it, with astype("int64")'
        )
    if kind not in "iu":
        return [
            None if is_null else value for value, is_null in zip(column, column.isna(), strict=True)
        ]
    values = column.to_numpy(f"{kind}8", na_value=0)
    return values.clip(0) if kind == "i" and values.min(initial=0) < 0 else values


def _from_arrow(column: Any) -> memoryview:
    pa, is_whole = pyarrow(), hasattr(column, "__arrow_c_array__")
    try:
        chunks = pa.chunked_array([pa.array(column)] if is_whole else column)
    except pa.ArrowException:
        raise InvalidStamp("Arrow has no type for this column; cast it to uint64") from None
    whole = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    whole = decoded(whole)
    if pa.types.is_floating(whole.type):
        raise InvalidStamp(_NO_FLOATS)
    if not (pa.types.is_integer(whole.type) or pa.types.is_null(whole.type)):
        raise InvalidStamp(f"a column of {whole.type} holds no stamps; cast it to uint64")
    if pa.types.is_signed_integer(whole.type) and (pyarrow(".compute").min(whole).as_py() or 0) < 0:
        whole = pyarrow(".compute").max_element_wise(whole, 0)
    return integers_in(whole)


def decoded(column: Any) -> Any:
    """A dictionary's values, one for each row; any other Arrow array as it is."""
    if not pyarrow().types.is_dictionary(column.type):
        return column
    return column.dictionary.cast(unviewed(column.type.value_type)).take(column.indices)


def unviewed(kind: Any) -> Any:
    """Polars writes text as views, with which pyarrow can do little."""
    pa = pyarrow()
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(
        kind, kind
    )


def integers_in(column: Any) -> memoryview:
    """An Arrow array's, as int64 or uint64, with 0 for each null."""
    pa = pyarrow()
    is_signed = pa.types.is_signed_integer(column.type)
    wide = pa.int64() if is_signed else pa.uint64()
    column = column if column.type == wide else column.cast(wide)
    if column.null_count:
        column = column.fill_null(over(array("q", [0]), wide)[0])
    data = memoryview(column.buffers()[1] or b"").cast("B")
    return data[8 * column.offset :][: 8 * len(column)].cast("q" if is_signed else "Q")


def over(values: Any, kind: Any, validity: Any = None) -> Any:
    """An Arrow array over a buffer's own memory. `pyarrow.array` would import pandas."""
    pa = pyarrow()
    return pa.Array.from_buffers(kind, len(values), [validity, pa.py_buffer(values)])


def arrow_columns(answers: Answers) -> dict[str, Any]:
    """With a null wherever there is no time."""
    pa, statuses = pyarrow(), answers.status.tobytes()
    has_time = statuses.translate(_HAS_TIME)
    validity = over(has_time, pa.uint8()).cast(pa.bool_()).buffers()[1] if 0 in has_time else None
    return {
        "time_ns": over(answers.time_ns, pa.int64(), validity),
        "bound_ns": over(answers.bound_ns, pa.int64(), validity),
        "status": arrow_words(statuses, STATUS_WORDS),
        "epoch": over(answers.epoch, pa.uint32(), validity),
    }


def arrow_words(statuses: bytes, words: Mapping[int, str]) -> Any:
    pa, ends = pyarrow(), array("i", [0])
    for word in words.values():
        ends.append(ends[-1] + len(word))
    spellings = pa.py_buffer("".join(words.values()).encode())
    dictionary = pa.StringArray.from_buffers(len(words), pa.py_buffer(ends), spellings)
    codes = over(statuses.translate(_codes(words)), pa.int8())
    return pa.DictionaryArray.from_arrays(codes, dictionary, safe=False)


def _codes(words: Iterable[int]) -> bytes:
    """Takes each status to its place among the words."""
    statuses = bytes(words)
    return bytes.maketrans(statuses, bytes(range(len(statuses))))


def keeping_integers(schema: Any, names: Container[str]) -> Any:
    """pandas turns an integer column with a null into floats, unless the schema tells it not to."""
    metadata = schema.metadata or {}
    try:
        about = json.loads(metadata[b"pandas"])
        described = {column["name"] for column in about["columns"]}
    except (KeyError, TypeError, ValueError):
        about, described = {"index_columns": [], "columns": []}, set()
    # pandas would read each new name as it does the old ones, which may be numbers or tuples.
    if [level.get("pandas_type") for level in about.get("column_indexes", [])] != ["unicode"]:
        about["column_indexes"] = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        if name in names and name not in described and pyarrow().types.is_integer(kind):
            nullable = str(kind).replace("u", "U").replace("i", "I")
            entry = {"pandas_type": str(kind), "numpy_type": nullable, "metadata": None}
            about["columns"].append({"name": name, "field_name": name, **entry})
    return schema.with_metadata(metadata | {b"pandas": json.dumps(about)})


def to_arrow(answers: Answers) -> Any:
    pa, columns = pyarrow(), arrow_columns(answers)
    schema = pa.schema({name: column.type for name, column in columns.items()})
    return pa.Table.from_arrays(list(columns.values()), schema=keeping_integers(schema, columns))


def index_of(column: Any) -> Any:
    """A pandas Series' index, or None. Without it, pandas would join answers to the wrong rows."""
    pandas = sys.modules.get("pandas")
    return column.index if pandas and isinstance(column, pandas.Series) else None


def to_pandas(answers: Answers, index: Any) -> Any:
    numpy, pandas = map(importlib.import_module, ("numpy", "pandas"))
    lacks_time = numpy.asarray(answers.status) > Status.STEPPED
    codes = numpy.frombuffer(answers.status.tobytes().translate(_codes(STATUS_WORDS)), "i1")

    def nullable(values: memoryview) -> Any:
        return pandas.arrays.IntegerArray(numpy.asarray(values), lacks_time.copy())

    columns = {
        "time_ns": nullable(answers.time_ns),
        "bound_ns": nullable(answers.bound_ns),
        "status": pandas.Categorical.from_codes(codes, list(STATUS_WORDS.values())),
        "epoch": nullable(answers.epoch),
    }
    return pandas.DataFrame(columns, index, copy=False)


@cache
def introduce_to_polars(item_type: type) -> None:
    """Polars takes any sequence item by item, and looks for an Arrow stream only in what is none.

    Times is both. So name it in the table that Polars consults for a sequence's first item.
    """
    polars = sys.modules["polars"]
    internals = vars(sys.modules.get("polars._utils.construction.dataframe", polars))

    def build(first: Any, data: Any, **options: Any) -> Any:
        if not hasattr(data, "__arrow_c_stream__"):
            return internals["_sequence_of_elements_to_pydf"](first, data=data, **options)
        schema = {key: options[key] for key in ("schema", "schema_overrides")}
        return polars.DataFrame(to_arrow(data), **schema)._df  # noqa: SLF001

    if dispatcher := internals.get("_sequence_to_pydf_dispatcher"):
        dispatcher.register(item_type, build)
        internals.get("_resolved_sequence_handlers", {}).pop(item_type, None)
