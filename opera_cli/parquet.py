"""Rows from and to Parquet, a few at a time. A column whose values have no type in common is written as text."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from opera_cli.values import Rows, to_text

CHUNK = 256  # rows that are held at once

Chunk = list[dict[str, Any]]

_MISFIT = (pa.ArrowException, ValueError, TypeError, OverflowError)


def read_parquet(file: IO[bytes]) -> Iterator[tuple[list[str], Chunk]]:
    """Chunks of rows, each with the columns' names."""
    # Unbuffered, a whole row group would be read at once, and that may be the whole file.
    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    for batch in table.iter_batches(batch_size=CHUNK, use_threads=False):
        # By way of text, a float32 0.1 stays 0.1 and does not become 0.10000000149.
        columns = [c.cast(pa.string()).cast(pa.float64()) if c.type == pa.float32() else c for c in batch.columns]
        yield batch.schema.names, pa.record_batch(columns, names=batch.schema.names).to_pylist()


def write_parquet(path: Path, rows: Rows) -> None:
    types = _column_types(rows)
    schema = pa.schema([(_as_text(name), pa.string() if kind is None else kind) for name, kind in types.items()])
    with pq.ParquetWriter(path, schema) as writer:
        for chunk in _chunks(rows):
            columns = [
                [_as_text(row.get(name)) if kind is None else row.get(name) for row in chunk]
                for name, kind in types.items()
            ]
            writer.write_table(pa.table(columns, schema=schema))


def _column_types(rows: Rows) -> dict[str, Any]:
    """Each column's Arrow type, or None where it must be text."""
    types: dict[str, Any] = defaultdict(pa.null)
    for name, values in _columns(rows):
        if types[name] is not None:
            try:
                types[name] = _unify([types[name], _common_type(values)])
            except _MISFIT:
                types[name] = None
    # A trial finds the rest: empty objects, huge integers, lone surrogates.
    for name, values in _columns(rows):
        if types[name] is not None:
            try:
                pq.write_table(pa.table({"trial": pa.array(values, types[name])}), pa.MockOutputStream())
            except _MISFIT:
                types[name] = None
    return types


def _common_type(values: list[Any]) -> Any:
    """Each Python type is looked at apart, since Arrow would take [0.5, True] for two floats."""
    by_type: dict[type, list[Any]] = defaultdict(list)
    for value in values:
        by_type[type(value)].append(value)
    types = [pa.null()]
    if lists := by_type.pop(list, []):
        types.append(pa.list_(_common_type([item for items in lists for item in items])))
    if objects := by_type.pop(dict, []):
        types.append(pa.struct({name: _common_type(column) for name, column in _columns_of(objects)}))
    return _unify([*types, *map(pa.infer_type, by_type.values())])


def _unify(types: list[Any]) -> Any:
    return pa.unify_schemas([pa.schema({"": kind}) for kind in types], promote_options="permissive").types[0]


def _chunks(rows: Rows) -> Iterator[Chunk]:
    remaining = iter(rows())
    while chunk := list(islice(remaining, CHUNK)):
        yield chunk


def _columns(rows: Rows) -> Iterator[tuple[str, list[Any]]]:
    return (column for chunk in _chunks(rows) for column in _columns_of(chunk))


def _columns_of(chunk: Chunk) -> Iterator[tuple[str, list[Any]]]:
    return ((name, [row.get(name) for row in chunk]) for name in {name: None for row in chunk for name in row})


def _as_text(value: Any) -> str | None:
    return None if value is None else to_text(value).encode(errors="backslashreplace").decode()
