"""Text to tokens and cuts for well-formed traces, written apart from opera_kernels so that it can check it."""

import bisect
import re
from typing import Any, NamedTuple

_STEP = re.compile(r"\S.*?(?=\n\s*\n|\Z)", re.DOTALL)
KEYWORD = re.compile(
    r"(?<![a-z])(wait|but|hm+|however|let me think)(?![a-z])|但|不过|然而|嗯|等等|等一下|让我想想", re.IGNORECASE
)


class Row(NamedTuple):
    prompt: str
    completion: str
    reference: str


class Tree(NamedTuple):
    """Asks for log P(reference | trunk[:cut]) at each cut, in rising order."""

    trunk: list[int]
    cuts: list[int]
    reference: list[int]

    @property
    def tokens(self) -> int:
        return self.cuts[-1] + len(self.cuts) * len(self.reference)

    @property
    def separate_tokens(self) -> int:
        return sum(self.cuts) + len(self.cuts) * len(self.reference)


class Trace(NamedTuple):
    ids: list[int]  # The prompt and the completion, up to the answer's end.
    cuts: list[int]  # Before each step, and after the last.
    keyword_steps: list[int]
    reference: list[int]

    @property
    def positions(self) -> int:
        return len(self.ids) + len(self.reference)

    def tree(self, *, needed_only: bool) -> Tree:
        """The cuts on either side of a keyword step, or all of them; then the answer's end."""
        needed = [self.cuts[step + side] for step in self.keyword_steps for side in (0, 1)]
        return Tree(self.ids, sorted({*(needed if needed_only else self.cuts), len(self.ids)}), self.reference)


def lay_out(tokenizer: Any, row: Row) -> Trace:
    message = [{"role": "user", "content": row.prompt}]
    rendered = tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
    prompt, reference = tokenizer([rendered, row.reference], add_special_tokens=False).input_ids
    completion = tokenizer(row.completion, add_special_tokens=False, return_offsets_mapping=True)
    starts, ends = zip(*completion.offset_mapping, strict=True)

    close = row.completion.index("</think>")
    opening = row.completion.find("<think>", 0, close)
    steps = list(_STEP.finditer(row.completion, 0 if opening < 0 else opening + len("<think>"), close))
    cuts = [len(prompt) + bisect.bisect_right(ends, char) for char in (*(step.start() for step in steps), close)]
    answered = completion.input_ids[: bisect.bisect_left(starts, len(row.completion.rstrip()))]
    return Trace(prompt + answered, cuts, [j for j, step in enumerate(steps) if KEYWORD.search(step[0])], reference)
