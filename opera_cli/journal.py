"""Finished batches on disk, from which an interrupted job goes on.

Each process appends to a file of its own: a line that describes the job, then a line per batch. No file has two
writers, so none needs a lock, and a kill can damage only the line that was being written.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from opera_cli.rows import digest
from opera_cli.terminal import UserError
from opera_cli.writers import writing


class Journal:
    def __init__(self, out: Path | None, job: dict[str, str]) -> None:
        """`job` has a digest of each thing that the results depend on, under the name to show if it changes."""
        if out is None:
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            self.folder = cache / "opera-kernels" / digest(job)
        else:
            self.folder = Path(f"{out.resolve()}.opera-resume")
        self.job = job
        self._own = self.folder / f"{uuid.uuid4().hex}.journal"

    def read(self) -> Iterator[dict[str, Any]]:
        """The batches that other processes have saved, now or earlier."""
        for path in sorted(set(self.folder.glob("*.journal")) - {self._own}):
            with suppress(FileNotFoundError), path.open("rb") as file:  # The same job, run twice, may just have ended.
                records = _whole_records(file)
                self._check(next(records, self.job))
                yield from records

    def save(self, record: dict[str, Any]) -> None:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._own.open("a", encoding="ascii") as file:
                file.writelines(f"{json.dumps(line)}\n" for line in ([record] if file.tell() else [self.job, record]))
                file.flush()
                os.fsync(file.fileno())

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _check(self, saved: dict[str, Any]) -> None:
        if changed := [name for name, value in self.job.items() if saved.get(name) != value]:
            raise UserError(
                f"{self.folder} holds an unfinished job with another {' and '.join(changed)}; "
                "finish that job, choose another --out, or discard it with --restart"
            )


def _whole_records(lines: Iterator[bytes]) -> Iterator[dict[str, Any]]:
    with suppress(ValueError):  # a line that was cut short
        for line in lines:
            yield json.loads(line)
