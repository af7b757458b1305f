"""A file's rows and their results in a temporary database, so that memory holds only the batch in work."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from opera_cli.rows import Row, digest
from opera_cli.terminal import UserError

# A group is ranked as a whole, so it has to fit in memory.
MAX_GROUP_ROWS = 4_096
MAX_GROUP_SIZE = 128_000_000  # characters: a thousand traces of 32,000 tokens

# A group goes by the number of its first row. `shared` has digests of what its rows must have in common.
_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE groups (first INTEGER PRIMARY KEY, key TEXT UNIQUE, shared TEXT, rows INTEGER, size INTEGER);
CREATE TABLE rows (number INTEGER PRIMARY KEY, first INTEGER, task_type TEXT, row BLOB, data BLOB);
CREATE INDEX rows_by_group ON rows (first);
CREATE TABLE results (number INTEGER PRIMARY KEY, result BLOB);
"""


class Batch(NamedTuple):
    """The consecutive groups from `first` to `last`."""

    first: int
    last: int
    rows: int
    size: int


class Spool:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._sql = database.execute
        self.rows = self.groups = self.size = 0
        self.digest = ""  # of everything in the input that a result depends on
        self.columns: set[str] = set()

    def add(self, row: Row) -> None:
        first, blobs = self._join_group(row), map(pickle.dumps, (replace(row, data={}), row.data))
        self._sql("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", (row.number, first, row.task_type, *blobs))
        self.rows, self.size = self.rows + 1, self.size + row.size
        self.digest = digest(self.digest, row.prompt, row.completion, row.reference, row.group, row.task_type)
        self.columns.update(row.data)

    def _join_group(self, row: Row) -> int:
        key, shared = row.group_key, " ".join(map(digest, (row.messages, row.reference, row.task_type)))
        found = self._sql("SELECT first, shared, rows, size FROM groups WHERE key = ?", (key,)).fetchone()
        first, expected, rows, size = found or (row.number, shared, 0, 0)
        for field, ours, theirs in zip(
            ("prompt", "reference", "task_type"), shared.split(), expected.split(), strict=True
        ):
            if ours != theirs and row.group is not None:
                raise UserError(f"{row.where}: group {row.group[:80]!r} has another {field} here than in row {first}")
        rows, size = rows + 1, size + row.size
        if rows > MAX_GROUP_ROWS or size > MAX_GROUP_SIZE:
            limit = f"{MAX_GROUP_ROWS:,} rows" if rows > MAX_GROUP_ROWS else f"{MAX_GROUP_SIZE:,} characters"
            raise UserError(
                f"{row.where}: the group that starts in row {first} is over the limit of {limit}; "
                "split it with a 'group' column"
            )
        self._sql("REPLACE INTO groups VALUES (?, ?, ?, ?, ?)", (first, key, expected, rows, size))
        self.groups += not found
        return first

    def task_types(self) -> Iterator[str | None]:
        return (task_type for (task_type,) in self._sql("SELECT DISTINCT task_type FROM rows"))

    def leaders(self, max_groups: int | None = None) -> Iterator[Row]:
        """The first row of each group."""
        query = "SELECT row FROM groups JOIN rows ON number = groups.first ORDER BY groups.first LIMIT ?"
        return (pickle.loads(row) for (row,) in self._sql(query, (max_groups or -1,)))

    def batches(self, size: float, max_groups: int | None = None) -> Iterator[Batch]:
        """Whole groups in batches of at most `size` characters. A larger group is a batch of its own."""
        batch = None
        query = "SELECT first, first, rows, size FROM groups ORDER BY first LIMIT ?"
        for group in map(Batch._make, self._sql(query, (max_groups or -1,))):
            if batch and batch.size + group.size <= size:
                batch = Batch(batch.first, group.last, batch.rows + group.rows, batch.size + group.size)
            else:
                yield from [batch] if batch else []
                batch = group
        yield from [batch] if batch else []

    def load(self, batch: Batch) -> list[Row]:
        """A batch's rows in the file's order, without their `data`."""
        query = "SELECT row FROM rows WHERE first BETWEEN ? AND ? ORDER BY number"
        return [pickle.loads(row) for (row,) in self._sql(query, (batch.first, batch.last))]

    def put_results(self, results: Iterable[tuple[int, dict[str, Any]]]) -> None:
        for number, result in results:
            self._sql("INSERT INTO results VALUES (?, ?)", (number, pickle.dumps(result)))

    def has_result(self, number: int) -> bool:
        return self._sql("SELECT 1 FROM results WHERE number = ?", (number,)).fetchone() is not None

    def results(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Each row's columns and its result, in the file's order."""
        query = "SELECT data, result FROM results JOIN rows USING (number) ORDER BY number"
        return ((pickle.loads(data), pickle.loads(result)) for data, result in self._sql(query))


@contextmanager
def spooled(rows: Iterable[Row]) -> Iterator[Spool]:
    """Read and check all rows. The database has no name on disk: only this process can see it, and none outlives it."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(_TABLES)
            spool = Spool(database)
            for row in rows:
                spool.add(row)
            yield spool
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot keep the rows in the temporary folder ({error}); set TMPDIR to another") from error
