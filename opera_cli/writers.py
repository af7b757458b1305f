"""Write rows as JSON Lines, JSON, CSV, TSV or Parquet, so that a file appears whole or not at all."""

import csv
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from opera_cli.readers import format_of, open_text
from opera_cli.terminal import UserError
from opera_cli.values import Rows, guard, to_json, to_text

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def check_format(path: Path) -> None:
    if format_of(path) not in FORMATS or path.name.lower().endswith(".parquet.gz"):
        raise UserError(f"{path}: expected a name that ends in {', '.join(FORMATS)} (for text, also with .gz)")


def check_output(path: Path, source: Path) -> None:
    """Refuse, before any work is done, an output that cannot be written or that would replace the input."""
    if path.exists():
        if not path.is_file():
            raise UserError(f"{path}: expected --out to name a file, but this is a folder or a device")
        with suppress(OSError):  # The reader reports an input that is not there.
            if os.path.samestat(path.stat(), os.fstat(0) if str(source) == "-" else source.stat()):
                raise UserError(f"{path}: --out names the input file; choose another name")
    with writing(path):
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in the system's errors, which otherwise name a temporary file, or no file for a full disk."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


@contextmanager
def atomic_path(path: Path, *, scratch: Path | None = None) -> Iterator[Path]:
    """A draft that replaces `path` if the block succeeds. It lies in `scratch`, by default beside `path`."""
    target = path.resolve()  # A link goes on pointing at the result.
    scratch = scratch or target.parent
    scratch.mkdir(parents=True, exist_ok=True)
    with writing(path), tempfile.TemporaryDirectory(prefix=".draft-", dir=scratch) as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def write_rows(path: Path | None, rows: Rows, *, scratch: Path | None = None) -> None:
    """Write in the format of the path's extension, or JSON Lines to standard output."""
    # A lone surrogate has no UTF-8, and the \udXXX that replaces it is its JSON escape.
    if path is None:
        sys.stdout.buffer.writelines(f"{to_json(row)}\n".encode(errors="backslashreplace") for row in rows())
        sys.stdout.flush()
        return
    check_format(path)
    with atomic_path(path, scratch=scratch) as draft:
        if (kind := format_of(path)) == ".parquet":
            from opera_cli.parquet import write_parquet  # pyarrow is slow to import.

            write_parquet(draft, rows)
            return
        with open_text(draft, "wt", encoding="utf-8", errors="backslashreplace") as file:
            if kind in (".csv", ".tsv"):
                _write_table(file, rows, "\t" if kind == ".tsv" else ",")
            elif kind == ".json":
                file.write("[")
                file.writelines(f"{',' if number else ''}\n{to_json(row)}" for number, row in enumerate(rows()))
                file.write("\n]\n")
            else:
                file.writelines(f"{to_json(row)}\n" for row in rows())


def _write_table(file: IO[str], rows: Rows, separator: str) -> None:
    names = list({name: None for row in rows() for name in row})
    writer = csv.writer(file, delimiter=separator, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(map(guard, names))
    writer.writerows([guard(to_text(row.get(name))) for name in names] for row in rows())
