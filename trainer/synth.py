"""Cold-start synthesis, after OPERA: reason until a reflection keyword, try several paragraphs, keep the likeliest.

All prompts of a batch go through these rounds together, and the branches of a round share one prefill.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accelerate.utils import gather_object

from opera_cli.terminal import UserError
from opera_kernels import rewards

from .config import SynthConfig
from .policy import load
from .run import Run, share
from .sampling import Draft, sample
from .task import TAIL, Example, Task, answer_context, source_fields

FILE = "traces.jsonl"


@dataclass
class Trace:
    example: Example
    ids: list[int]
    budget: int  # The most tokens of reasoning.
    reflections: int = 0
    ended: bool = False  # The model has closed its reasoning, or its turn.

    @property
    def room(self) -> int:
        return 0 if self.ended else max(self.budget - len(self.ids), 0)


class Stretch(Draft, ABC):
    """More reasoning. It ends early where the model writes the closing tag or ends its turn."""

    def __init__(self, task: Task, trace: Trace, member: int) -> None:
        seed = (task.config.seed, trace.example.number, trace.reflections, member)
        super().__init__([*trace.example.prompt.tolist(), *trace.ids], trace.room, task.stop_ids, seed)
        self.task, self.ended = task, False

    def accept(self, token: int, logprob: float, entropy: float) -> None:
        super().accept(token, logprob, entropy)
        # The tag may have begun in the stretch before.
        tail = self.task.decode([*self.context[-TAIL:], *self.ids[-TAIL:]][-TAIL:])
        self.ended = self.stopped or self.task.layout.close_tag in tail.rpartition(self.task.layout.open_tag)[2]
        self.stopped = self.ended or self.reached(self.task.decode(self.ids[-TAIL:]))

    @abstractmethod
    def reached(self, tail: str) -> bool:
        """Whether the stretch is complete, given the text of its last tokens."""

    def add_to(self, trace: Trace) -> None:
        trace.ids += [token for token in self.ids if token not in self.stop_ids]
        trace.ended = self.ended


class UntilKeyword(Stretch):
    """The brake. It ends with the token that completes a keyword."""

    def reached(self, tail: str) -> bool:
        start = max(0, len(self.ids) - TAIL)
        pattern = rewards.keywords_of(self.task.reward)
        match = pattern.search(tail, 1 if start else 0)  # A cut-off tail may start inside a word.
        if not match or match.end() == len(tail):  # Only the next character tells "but" from "button".
            return False
        while self.task.decode(self.ids[start:-1]).startswith(tail[: match.end()]):
            self.ids.pop()
        return True


class Paragraph(Stretch):
    def reached(self, tail: str) -> bool:
        return bool(rewards.STEP_SEPARATOR.search(tail))


def synthesize(config: SynthConfig, *, resume: bool = False) -> None:
    run, task = Run(config, resume=resume), Task(config)
    examples = task.read(config.data, ())
    model = load(config)
    task.bind(model)
    kept = task.fitting(examples)
    with run.claim(task.digests(model)):
        size, written, last = _progress(run)
        run.world.wait_for_everyone()
        run.begin({FILE: size})
        left = [example for example in kept if example.number >= last]
        chunk = max(1, config.sample_batch // config.branches) * run.world.num_processes
        with run.progress() as bar:
            for start in bar.track(range(0, len(left), chunk), description="synth"):
                rows = gather_object(write_traces(task, config, model, share(left[start : start + chunk])))
                run.append(FILE, sorted(rows, key=lambda row: row["row"]))
                written += len(rows)
        dropped = f"{len(kept) - written} had no answer, {len(examples) - len(kept)} prompts were too long"
        if not written:
            raise UserError(f"no trace was written ({dropped}); try a larger max_new_tokens in another --out")
        run.say(f"{written} traces are in {run.folder / FILE} ({dropped})")


def write_traces(task: Task, config: SynthConfig, model: Any, examples: Sequence[Example]) -> list[dict[str, Any]]:
    """A row of SFT data for each example whose trace led to an answer."""

    def begin(example: Example) -> Trace:
        room, budget = task.room(len(example.prompt)), config.reasoning_budget
        opening = task.ids(task.encoder.opening(example.prompt))
        return Trace(example, opening, budget if budget is not None and budget < room else room * 3 // 4)

    def write(drafts: Sequence[Draft]) -> None:
        batch, heat = config.sample_batch, config.temperature
        sample(model, drafts, batch=batch, temperature=heat, top_k=config.top_k, top_p=config.top_p)

    going = traces = list(map(begin, examples))
    for _ in range(config.max_reflections):
        brakes = [UntilKeyword(task, trace, 0) for trace in going]
        write(brakes)
        for trace, brake in zip(going, brakes, strict=True):
            brake.add_to(trace)
        going = [trace for trace in going if trace.room]
        forks = [[Paragraph(task, trace, i + 1) for i in range(config.branches)] for trace in going]
        write([branch for fork in forks for branch in fork])
        for trace, fork in zip(going, forks, strict=True):
            max(fork, key=lambda branch: branch.logprob / len(branch.ids)).add_to(trace)  # The lowest perplexity.
            trace.reflections += 1
        going = [trace for trace in going if trace.room]
    items = [task.sample(trace.example, trace.ids) for trace in traces]
    answers = [_answer(task, trace, item) for trace, item in zip(traces, items, strict=True)]
    write(answers)
    return [
        {"row": trace.example.number + 1, **source_fields(trace.example)}
        | {"completion": whole.text, "reflections": trace.reflections, "truncated": not answer.stopped}
        for trace, item, answer in zip(traces, items, answers, strict=True)
        if (whole := task.continued(item, answer)).answer
    ]


def _answer(task: Task, trace: Trace, item: rewards.Sample) -> Draft:
    context = answer_context(item).tolist()
    room = task.room(item.prompt_length) - (len(context) - item.prompt_length)
    return Draft(context, room, task.stop_ids, (task.config.seed, trace.example.number, trace.reflections + 1, 0))


def _progress(run: Run) -> tuple[int, int, int]:
    """The bytes and the number of the whole lines written so far, and the last one's `row`."""
    size, written, last = 0, 0, 0
    if (path := run.folder / FILE).exists():
        with path.open("rb") as file:
            for line in (line for line in file if line.endswith(b"\n")):
                size, written, last = size + len(line), written + 1, json.loads(line)["row"]
    return size, written, last
