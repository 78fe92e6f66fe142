"""Exchanges columns with Arrow, pandas and Polars.

`extract_stamps` takes the stamps from a column of one of those libraries, and `to_arrow` and
`to_pandas` present a batch's answers as a table. Both directions share memory where they can, and
neither passes an integer through a float. The Arrow and Parquet codecs use the same helpers.

The libraries are optional and slow to load. Each is imported only when the caller has passed one of
its objects or asked for one, which is also why their types appear here as `Any`.
"""

import importlib
import json
import re
import sys
from array import array
from collections.abc import Container, Mapping
from importlib.util import find_spec
from typing import Any, Protocol

from phcsyncd.errors import Error, InvalidStamp
from phcsyncd.status import STATUS_WORDS, Status, status_to_code_table

#: A table for `bytes.translate`, which maps a status to 1 if it has a time and to 0 otherwise.
_HAS_TIME = bytes(status <= Status.STEPPED for status in range(256))
_TEXT_TYPE = "(large_)?(string|binary)(_view)?"
_NO_FLOATS = (
    "the column holds floats, which can't hold every stamp exactly; read it as integers that may "
    'be null (in pandas, dtype="UInt64")'
)


class _AnswerColumns(Protocol):
    """The buffers of `answers.Times`, which this module cannot import without a cycle."""

    @property
    def time_ns(self) -> memoryview: ...
    @property
    def bound_ns(self) -> memoryview: ...
    @property
    def status(self) -> memoryview: ...
    @property
    def epoch(self) -> memoryview: ...


def pyarrow(submodule: str = "") -> Any:
    """Import pyarrow or a submodule such as ".ipc", or raise Error saying how to install it."""
    try:
        return importlib.import_module("pyarrow" + submodule)
    except ModuleNotFoundError:
        raise Error(
            "Arrow and Parquet need pyarrow; in phcsyncd's venv `pip install pyarrow`, or in the "
            'source tree `pip install ".[arrow]"`. Debian has no pyarrow package, so on Debian '
            "install phcsyncd from its wheel"
        ) from None
    except ImportError as error:  # as when pyarrow is too new for the NumPy beside it
        raise Error(f"pyarrow is installed, but can't be loaded: {error}") from None


def extract_stamps(column: Any) -> Any:
    """Return the stamps in a pandas, Arrow or Polars column, as a buffer or a list.

    Null and negative values become 0 in a buffer, and nulls become None in a list. Neither gets a
    time. The result is None if the object is not a column that can be read in bulk, and the caller
    should then iterate over it.
    """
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
    """Return a pandas column as a NumPy array if it holds integers, and otherwise as a list."""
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
    """Return the stamps of an object that has the Arrow PyCapsule interface, as one buffer."""
    pa, is_one_array = pyarrow(), hasattr(column, "__arrow_c_array__")
    try:
        chunks = pa.chunked_array([pa.array(column)] if is_one_array else column)
    except pa.ArrowException:
        raise InvalidStamp("Arrow has no type for this column; cast it to uint64") from None
    combined = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    combined = decode_dictionary(combined)
    if pa.types.is_floating(combined.type):
        raise InvalidStamp(_NO_FLOATS)
    if not (pa.types.is_integer(combined.type) or pa.types.is_null(combined.type)):
        raise InvalidStamp(f"a column of {combined.type} holds no stamps; cast it to uint64")
    is_signed = pa.types.is_signed_integer(combined.type)
    if is_signed and (pyarrow(".compute").min(combined).as_py() or 0) < 0:
        combined = pyarrow(".compute").max_element_wise(combined, 0)
    return integers_in(combined)


def decode_dictionary(column: Any) -> Any:
    """Expand a dictionary-encoded Arrow array to plain values. Return any other unchanged."""
    if not pyarrow().types.is_dictionary(column.type):
        return column
    return column.dictionary.cast(without_view_type(column.type.value_type)).take(column.indices)


def decoded(column: Any) -> Any:
    """Return an Arrow array without any dictionary, run-end encoding or extension type."""
    pa, column = pyarrow(), decode_dictionary(column)
    if pa.types.is_run_end_encoded(column.type):
        return pyarrow(".compute").run_end_decode(column)
    return decoded(column.storage) if isinstance(column, pa.ExtensionArray) else column


def children_of(column: Any) -> list[Any] | None:
    """Return a struct's fields, or a list's items, or None for any other Arrow array."""
    if pyarrow().types.is_struct(column.type):
        return list(column.flatten())
    return [as_list(column).flatten()] if hasattr(column, "flatten") else None


def as_list(column: Any) -> Any:
    """Return a map as a list of its entries, which more of pyarrow accepts, and a list as it is."""
    pa = pyarrow()
    return column.cast(pa.list_(column.type.field(0))) if pa.types.is_map(column.type) else column


def leaves_of(column: Any) -> list[Any]:
    """Return the arrays that hold the values of an Arrow array, which may be nested."""
    children = children_of(column := getattr(column, "storage", column))
    return [column] if children is None else [leaf for c in children for leaf in leaves_of(c)]


def decoded_bytes(leaf: Any) -> int:
    """Return an Arrow array's size once the values that its rows share are copied to each."""
    types, compute = pyarrow().types, pyarrow(".compute")
    if without_view_type(leaf.type) != leaf.type:  # each view begins with its length
        views = memoryview(leaf.buffers()[1]).cast("B").cast("I")
        return sum(views[4 * leaf.offset :: 4][: len(leaf)])
    if not (types.is_dictionary(leaf.type) or types.is_run_end_encoded(leaf.type)):
        return int(leaf.nbytes)
    values = leaf.dictionary if types.is_dictionary(leaf.type) else leaf.values
    if not (types.is_dictionary(leaf.type) and re.fullmatch(_TEXT_TYPE, str(values.type))):
        return len(leaf) * int(values.nbytes) // max(len(values), 1)
    lengths = compute.binary_length(values.cast(without_view_type(values.type)))
    return compute.sum(lengths.take(leaf.indices)).as_py() or 0


def without_view_type(kind: Any) -> Any:
    """Return the plain Arrow type for a string or binary view type, and any other type unchanged.

    Polars writes text as view types, which few of pyarrow's functions accept.
    """
    pa = pyarrow()
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(
        kind, kind
    )


def integers_in(column: Any) -> memoryview:
    """Return an Arrow integer array as a buffer of int64 or uint64, with 0 for each null."""
    pa = pyarrow()
    is_signed = pa.types.is_signed_integer(column.type)
    wide = pa.int64() if is_signed else pa.uint64()
    column = column if column.type == wide else column.cast(wide)
    if column.null_count:
        column = column.fill_null(wrap_buffer(array("q", [0]), wide)[0])
    data = memoryview(column.buffers()[1] or b"").cast("B")
    return data[8 * column.offset :][: 8 * len(column)].cast("q" if is_signed else "Q")


def wrap_buffer(values: Any, kind: Any, validity: Any = None) -> Any:
    """Return an Arrow array of type `kind` that shares a buffer's memory.

    `validity` is Arrow's bitmap of the rows that are not null. `pyarrow.array` is avoided because
    it imports pandas.
    """
    pa = pyarrow()
    return pa.Array.from_buffers(kind, len(values), [validity, pa.py_buffer(values)])


def _arrow_columns(answers: _AnswerColumns) -> dict[str, Any]:
    """Return the answers as Arrow arrays by name, with nulls where there is no time."""
    pa, statuses = pyarrow(), answers.status.tobytes()
    has_time = statuses.translate(_HAS_TIME)
    validity = (
        wrap_buffer(has_time, pa.uint8()).cast(pa.bool_()).buffers()[1] if 0 in has_time else None
    )
    return {
        "time_ns": wrap_buffer(answers.time_ns, pa.int64(), validity),
        "bound_ns": wrap_buffer(answers.bound_ns, pa.int64(), validity),
        "status": arrow_words(statuses, STATUS_WORDS),
        "epoch": wrap_buffer(answers.epoch, pa.uint32(), validity),
    }


def arrow_words(statuses: bytes, words: Mapping[int, str]) -> Any:
    """Return status bytes as a dictionary-encoded Arrow array of their names in `words`."""
    pa, ends = pyarrow(), array("i", [0])
    for word in words.values():
        ends.append(ends[-1] + len(word))
    spellings = pa.py_buffer("".join(words.values()).encode())
    dictionary = pa.StringArray.from_buffers(len(words), pa.py_buffer(ends), spellings)
    codes = wrap_buffer(statuses.translate(status_to_code_table(words)), pa.int8())
    return pa.DictionaryArray.from_arrays(codes, dictionary, safe=False)


def with_nullable_integers(schema: Any, names: Container[str]) -> Any:
    """Return the schema with metadata that makes pandas read the named integer columns as nullable.

    Without the metadata, pandas converts an integer column that has a null to floats, which rounds
    nanosecond times. Columns that the metadata already describes are left as they are.
    """
    metadata = schema.metadata or {}
    try:
        pandas_metadata = json.loads(metadata[b"pandas"])
        described = {column["name"] for column in pandas_metadata["columns"]}
    except (KeyError, TypeError, ValueError):
        pandas_metadata, described = {"index_columns": [], "columns": []}, set()
    # If the existing column labels are numbers or tuples, pandas would try to parse the names of
    # the added columns in the same way, so drop the description of the labels.
    label_types = [level.get("pandas_type") for level in pandas_metadata.get("column_indexes", [])]
    if label_types != ["unicode"]:
        pandas_metadata["column_indexes"] = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        if name in names and name not in described and pyarrow().types.is_integer(kind):
            nullable = str(kind).replace("u", "U").replace("i", "I")
            entry = {"pandas_type": str(kind), "numpy_type": nullable, "metadata": None}
            pandas_metadata["columns"].append({"name": name, "field_name": name, **entry})
    return schema.with_metadata(metadata | {b"pandas": json.dumps(pandas_metadata)})


def to_arrow(answers: _AnswerColumns) -> Any:
    """Return the answers as a pyarrow Table that shares their memory."""
    pa, columns = pyarrow(), _arrow_columns(answers)
    schema = pa.schema({name: column.type for name, column in columns.items()})
    return pa.Table.from_arrays(
        list(columns.values()), schema=with_nullable_integers(schema, columns)
    )


def series_index(column: Any) -> Any:
    """Return the index of a pandas Series, or None for any other object.

    The answers need the stamps' index, or pandas would join them to the wrong rows.
    """
    pandas = sys.modules.get("pandas")
    return column.index if pandas and isinstance(column, pandas.Series) else None


def to_pandas(answers: _AnswerColumns, index: Any) -> Any:
    """Return the answers as a pandas DataFrame of nullable integers that shares their memory."""
    numpy, pandas = map(importlib.import_module, ("numpy", "pandas"))
    lacks_time = numpy.asarray(answers.status) > Status.STEPPED
    codes = numpy.frombuffer(
        answers.status.tobytes().translate(status_to_code_table(STATUS_WORDS)), "i1"
    )

    def nullable(values: memoryview) -> Any:
        return pandas.arrays.IntegerArray(numpy.asarray(values), lacks_time.copy())

    columns = {
        "time_ns": nullable(answers.time_ns),
        "bound_ns": nullable(answers.bound_ns),
        "status": pandas.Categorical.from_codes(codes, list(STATUS_WORDS.values())),
        "epoch": nullable(answers.epoch),
    }
    return pandas.DataFrame(columns, index, copy=False)
