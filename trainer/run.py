"""A run's folder: who may write to it, and its logs, which a resumed run cuts back to its checkpoint."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from filelock import FileLock, Timeout
from rich.progress import Progress

from opera_cli.terminal import UserError, progress_bar, say
from opera_cli.values import to_json
from opera_cli.writers import atomic_path

from . import settings
from .config import Config

LOGS = ("metrics.jsonl", "eval.jsonl", "samples.jsonl", "traces.jsonl")
INPUTS = "inputs.json"
OUTPUTS = (settings.SAVED, INPUTS, *LOGS, "checkpoints", "final", "tensorboard")
# What a resumed run may change. The rest would make it another experiment under the old one's name.
ADJUSTABLE = {"steps", "save_every", "sample_batch", "micro_batch_tokens", "gradient_checkpointing", "fsdp"}
ADJUSTABLE |= {"out", "model", "data", "eval_data", "traces"}  # Files may move: what they hold is compared instead.
PATIENCE = timedelta(hours=6)  # A process that has sampled its groups waits for the slowest, far beyond NCCL's default.


def share[T](items: Sequence[T]) -> Sequence[T]:
    """This process's part of the work, which may be empty."""
    world = PartialState()
    return items[world.process_index :: world.num_processes]


class Run:
    """Creating one checks the folder and changes nothing. Only the main process ever writes."""

    def __init__(self, config: Config, *, resume: bool) -> None:
        self.config, self.folder, self.resume = config, Path(config.out), resume
        self.world = PartialState(cpu=not torch.cuda.is_available(), timeout=PATIENCE)
        self.inputs: Mapping[str, str] = {}
        self.saved = self._check()

    @contextmanager
    def claim(self, inputs: Mapping[str, str]) -> Iterator[None]:
        """Hold the folder against other runs. `inputs` are digests, which a resumed run must share with its start."""
        self.inputs = inputs
        self._check()
        self.world.wait_for_everyone()  # Every process has made its check before the folder changes.
        with ExitStack() as held:
            if self.world.is_main_process:
                self.folder.mkdir(parents=True, exist_ok=True)
                try:
                    held.enter_context(FileLock(self.folder / ".lock", blocking=False))
                except Timeout as error:
                    raise UserError(f"{self.folder} is in use by another run") from error
                self.saved = self._check()  # Another run may have come and gone while the model loaded.
            yield
        self.world.wait_for_everyone()

    def begin(self, sizes: Mapping[str, int]) -> None:
        """Save the config and the digests, and cut each log back to its size in `sizes`, or to nothing."""
        if not self.world.is_main_process:
            return
        for name, text in ((settings.SAVED, settings.dump(self.config)), (INPUTS, json.dumps(self.inputs))):
            with atomic_path(self.folder / name) as draft:
                draft.write_text(text, encoding="utf-8")
        for name, size in self.sizes().items():
            os.truncate(self.folder / name, min(size, sizes.get(name, 0)))

    def sizes(self) -> dict[str, int]:
        return {name: path.stat().st_size for name in LOGS if (path := self.folder / name).exists()}

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Add lines to a log, and wait until they are on disk: a checkpoint may count on them next."""
        if self.world.is_main_process:
            with (self.folder / name).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{to_json(row)}\n" for row in rows)
                file.flush()
                os.fsync(file.fileno())

    def say(self, message: str) -> None:
        if self.world.is_main_process:
            say(message)

    def progress(self) -> Progress:
        return progress_bar(disable=not self.world.is_main_process)

    def _check(self) -> dict[str, Any]:
        """The settings of the run that is being resumed; none for a new one."""
        found = [name for name in OUTPUTS if (self.folder / name).exists()]
        if not found:
            return {}
        if not self.resume or settings.SAVED not in found:
            advice = "pass --resume to go on with it, or choose" if settings.SAVED in found else "choose"
            raise UserError(f"{self.folder} already holds a run ({', '.join(found)}): {advice} another --out")
        saved = settings.read(self.folder / settings.SAVED, type(self.config))
        for name, value in asdict(self.config).items():
            if value != saved.get(name) and (name not in ADJUSTABLE or (name == "steps" and value < saved[name])):
                raise UserError(f"cannot resume {self.folder}: it has {name} = {saved.get(name)!r}, got {value!r}")
        digests = json.loads((self.folder / INPUTS).read_bytes()) if INPUTS in found else self.inputs
        if changed := [name for name, digest in self.inputs.items() if digest != digests.get(name)]:
            raise UserError(f"cannot resume {self.folder}: its {changed[0]} has changed")
        return saved
