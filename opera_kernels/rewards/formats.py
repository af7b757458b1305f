"""Where reasoning and answer stand in a completion."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opera_kernels.rewards.chat import end_of_turn
from opera_kernels.rewards.options import WORD, check_options, one_of, option
from opera_kernels.rewards.steps import stripped
from opera_kernels.scoring import encode_continuation

FORMATS = one_of("think", "answer")
OPEN_ANSWER, CLOSE_ANSWER = "<answer>", "</answer>"


class Spans(NamedTuple):
    """Slices of a completion's text. The answer has no outer white space, and is empty where there is none."""

    closed: bool
    reasoning: slice
    tagged: slice  # The reasoning with its tags.
    answer: slice


@dataclass(frozen=True)
class Format:
    """`think` is `<think>…</think>` and then the answer; `answer` is `<think>…</think><answer>…</answer>`."""

    name: str = option("think", FORMATS)
    open_tag: str = option("<think>", WORD)
    close_tag: str = option("</think>", WORD)

    def __post_init__(self) -> None:
        check_options(self)
        if self.close_tag in self.open_tag:
            raise ValueError(f"expected a close_tag that open_tag {self.open_tag!r} lacks, got {self.close_tag!r}")

    @property
    def bridge(self) -> str:
        """The text between the reasoning and the answer."""
        return self.close_tag + (OPEN_ANSWER if self.name == "answer" else "\n\n")

    def terminator(self, tokenizer: Any, chat_template_kwargs: Mapping[str, Any] | None = None) -> np.ndarray:
        """The ids that end an answer."""
        if self.name == "answer":
            return encode_continuation(tokenizer, CLOSE_ANSWER).ids
        token = end_of_turn(tokenizer, chat_template_kwargs)
        if token is None:
            raise ValueError("expected a tokenizer with an EOS token or a chat template that ends turns, got neither")
        return np.array([token], dtype=np.int64)

    def join(self, reasoning: str, answer: str) -> str:
        return self.open_tag + reasoning + self.bridge + answer + (CLOSE_ANSWER if self.name == "answer" else "")

    def split(self, text: str) -> Spans:
        head, closing, _ = text.partition(self.close_tag)
        before, opening, _ = head.partition(self.open_tag)
        start = len(before) if opening else 0  # Without an opening tag, the chat template has prefilled it.
        stop = len(head) + len(closing)
        reasoning = slice(start + len(opening), len(head))
        return Spans(bool(closing), reasoning, slice(start, stop), self._answer(text, stop))

    def _answer(self, text: str, start: int) -> slice:
        if self.name == "think":
            return stripped(text, start, len(text))
        opening = text.find(OPEN_ANSWER, start)
        closing = text.find(CLOSE_ANSWER, opening) if opening >= 0 else -1
        return stripped(text, opening + len(OPEN_ANSWER), closing) if closing >= 0 else slice(start, start)
