"""Stream the records of a JSON Lines, JSON, CSV, TSV or Parquet file, whatever its columns mean."""

import csv
import gzip
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from opera_cli.terminal import UserError
from opera_cli.values import decoder, unguard

MAX_ROW_SIZE = 16_000_000  # characters: about four million tokens
MAX_DEPTH = 32  # lists and objects inside one another; Parquet's readers stop not far beyond this
TOO_DEEP = f"lists and objects are nested deeper than the limit of {MAX_DEPTH}"
TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters"
HEADER_LINES = 50  # how far down a table's header may stand, under a title or notes
TABLES = (".csv", ".tsv", ".parquet")

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files joined with `cat` keep their byte-order marks.
_UNDECODED = re.compile("[\udc80-\udcff]")


def format_of(path: Path) -> str:
    """The extension that names a file's format: ".csv" for "Data.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path, mode: str, *, encoding: str, errors: str) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, encoding=encoding, errors=errors, newline="")


def plain_name(column: str) -> str:
    """A column's name without regard to letter case and spacing: "Task Type " is "task_type"."""
    return "_".join(column.casefold().replace("-", " ").split())


class Records:
    """The records of a file, or of standard input for "-". A table's header is found by the `expected` names."""

    def __init__(self, path: Path, expected: Collection[str]) -> None:
        self.path, self.expected = path, {plain_name(name) for name in expected}
        self.name = "standard input" if str(path) == "-" else str(path)
        self.row, self.line = 1, 0  # line 0: not known, or the format has no lines

    @property
    def where(self) -> str:
        """The place of the record that is being read."""
        return f"{self.name}, row {self.row}" + (f" (line {self.line})" if self.line not in (0, self.row) else "")

    def __iter__(self) -> Iterator[Any]:
        try:
            for record in self._parquet() if format_of(self.path) == ".parquet" else self._text():
                yield record
                self.row, self.line = self.row + 1, 0
        except UserError:
            raise
        except json.JSONDecodeError as error:
            near = error.doc[error.pos : error.pos + 24].partition("\n")[0]
            place = repr(near) if near.strip() else "the end of the line"
            raise UserError(f"{self.where}: broken JSON ({error.msg.removesuffix(' at')} at {place})") from error
        except RecursionError as error:
            raise UserError(f"{self.where}: {TOO_DEEP}") from error
        except csv.Error as error:
            raise UserError(f"{self.where}: broken CSV ({error}); check the row's quotation marks") from error
        except (ValueError, ArithmeticError, RuntimeError, EOFError, zlib.error, OSError) as error:
            if isinstance(error, OSError) and error.filename:
                raise UserError(f"{self.name}: {error.strerror}") from error
            raise UserError(f"{self.where}: {error}") from error

    def _parquet(self) -> Iterator[dict[str, Any]]:
        from opera_cli.parquet import read_parquet  # pyarrow is slow to import.

        with self.path.open("rb") as file:
            for names, records in read_parquet(file):
                _refuse_repeats(names)
                yield from records

    def _text(self) -> Iterator[Any]:
        if str(self.path) == "-":
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
            yield from self._json(_JsonText(sys.stdin))
            return
        # Bytes that are not UTF-8 are let through, to be refused at the row that holds them.
        with open_text(self.path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from self._csv(file) if format_of(self.path) in TABLES else self._json(_JsonText(file))

    def _json(self, text: "_JsonText") -> Iterator[Any]:
        """Values one after another, as in JSON Lines, or inside one array."""
        in_array = text.take("[")
        while text.peek() not in ("", "]"):
            self.line = text.line
            yield text.value()
            if in_array and not text.take(","):
                break
        if (in_array and not text.take("]")) or text.peek():
            self.line = text.line
            raise ValueError(f"broken JSON (unexpected {repr(text.peek()) if text.peek() else 'end of the file'})")

    def _csv(self, file: IO[str]) -> Iterator[dict[str, str]]:
        csv.field_size_limit(MAX_ROW_SIZE)
        lines = _lines(file)
        top = list(islice(lines, HEADER_LINES))
        if not top:
            return
        at, dialect = self._find_header(top)
        if top[at].endswith(("\r\n", "\r")):  # Whatever gave the rows this ending gave it to the lines in a cell too.
            top, lines = [_with_lf(line) for line in top], map(_with_lf, lines)
        reader = csv.reader(chain(top[at:], lines), strict=True, **dialect)
        names = [name.strip() for name in next(reader)]
        _refuse_repeats(filter(None, names))
        guarded = {"reward", "status"} <= set(names)  # `score` wrote it
        self.line = at + reader.line_num + 1
        for cells in reader:
            _refuse_undecoded("".join(names + cells))
            if any(map(str.strip, cells)):
                yield _record(names, [unguard(cell) for cell in cells] if guarded else cells)
            self.line = at + reader.line_num + 1

    def _find_header(self, top: list[str]) -> tuple[int, dict[str, Any]]:
        """The first line, and the separator, that give the most of the expected names."""

        def matches(at: int, separator: str) -> int:
            return len(self.expected & {plain_name(cell.strip().strip('"')) for cell in top[at].split(separator)})

        separators = "\t,;|" if format_of(self.path) == ".tsv" else ",;\t|"
        at, separator = max(((at, s) for at in range(len(top)) for s in separators), key=lambda pair: matches(*pair))
        if not matches(at, separator):
            _refuse_undecoded(top[0])
            raise UserError(
                f"{self.name}: no header in the first {HEADER_LINES} lines has a column that is known, such as "
                f"'prompt' (the file starts with {top[0][:80]!r}); name the columns with --map prompt=COLUMN"
            )
        # A text may start with a space, so spaces after separators are dropped only where the header has them.
        return at, {"delimiter": separator, "skipinitialspace": separator != "\t" and f"{separator} " in top[at]}


class _JsonText:
    """A window on a stream of JSON, a little longer than the value that is being read."""

    def __init__(self, file: IO[str]) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, 1

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end."""
        while not (found := _NOT_SPACE.search(self.text, self.at)):
            self._advance(len(self.text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = decoder.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                # No token spans lines, so more text cannot mend an error that a line break follows.
                broken = self.text.find("\n", error.pos) >= 0
                if not broken and len(self.text) - self.at > MAX_ROW_SIZE:
                    raise ValueError(TOO_LARGE) from None
                if broken or not self._read_more():
                    _refuse_undecoded(self.text[self.at : error.pos + 1])
                    raise
        if end - self.at > MAX_ROW_SIZE:
            raise ValueError(TOO_LARGE)
        _refuse_undecoded(self.text[self.at : end])
        self._advance(end)
        return value

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def _read_more(self) -> bool:
        rest = self.text[self.at :]
        more = self.file.read(max(len(rest), 1 << 16))  # Doubling keeps the parsing of a long value linear.
        if more:
            self.text, self.at = rest + more, 0
        return bool(more)


def _lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_ROW_SIZE + 1):
        if len(line) > MAX_ROW_SIZE:
            raise ValueError(TOO_LARGE)
        yield line


def _with_lf(line: str) -> str:
    return line.rstrip("\r\n") + "\n"


def _record(names: list[str], cells: list[str]) -> dict[str, str]:
    if any(map(str.strip, cells[len(names) :])):
        raise ValueError(f"{len(cells)} cells under {len(names)} columns; quote a text that holds the separator")
    pairs = enumerate(zip(names, cells, strict=False), 1)
    return {name or f"column {number}": cell for number, (name, cell) in pairs if name or cell.strip()}


def _refuse_repeats(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"the column {name!r} appears twice")


def _refuse_undecoded(text: str) -> None:
    if found := _UNDECODED.search(text):
        raise ValueError(f"the byte 0x{ord(found[0]) - 0xDC00:02x} is not UTF-8; save the file as UTF-8")
