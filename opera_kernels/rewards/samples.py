"""From texts, messages or sampled ids to samples, in which every context is a slice of one array of ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from opera_kernels.rewards.chat import checked, encode_prompt, is_messages, special_ids, stop_ids
from opera_kernels.rewards.decoding import Decoded, Decoder
from opera_kernels.rewards.formats import Format
from opera_kernels.rewards.steps import split_steps
from opera_kernels.scoring import as_ids, encode_continuation


@dataclass(frozen=True, eq=False)
class Sample:
    """One completion of a prompt, with its reference. `cuts` and `end` are lengths of prefixes of `ids`."""

    ids: np.ndarray  # Prompt and completion.
    prompt_length: int
    length: int  # Without the stop tokens and padding at the end.
    reference: np.ndarray
    reference_text: str
    task_type: str | None
    text: str  # The completion, without the stop tokens at its end.
    closed: bool
    reasoning: str
    steps: list[str]
    answer: str
    cuts: list[int]  # Contexts 0 to n: before each step, and before the closing tag.
    end: int  # Through the answer's last non-space character; without an answer, through the reasoning and its tag.
    reasoning_tokens: int  # Tags included.
    answer_tokens: int
    encoder: "Encoder"

    @property
    def prompt(self) -> np.ndarray:
        return self.ids[: self.prompt_length]

    @property
    def completion(self) -> np.ndarray:
        return self.ids[self.prompt_length :]

    @property
    def bridge(self) -> np.ndarray:
        """The ids that lead from the reasoning to the answer."""
        return self.encoder.ids(self.encoder.layout.bridge)

    @cached_property
    def target(self) -> np.ndarray:
        """The reference and the format's terminator."""
        return np.concatenate([self.reference, self.encoder.terminator])


class Encoder:
    """Makes samples with one tokenizer and format. Prompts and references that repeat are tokenised once."""

    def __init__(
        self,
        tokenizer: Any,
        layout: Format,
        *,
        model: Any = None,
        system_prompt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer, self.layout = tokenizer, layout
        self._system_prompt, self._template_options = system_prompt, chat_template_kwargs
        self._stops = stop_ids(tokenizer, model, chat_template_kwargs) | {tokenizer.pad_token_id}
        if model is None:  # Its generation config could name any of these.
            self._stops |= special_ids(tokenizer, but=layout.join("", ""))
        self._decode = Decoder(tokenizer)
        self._prompts: dict[str, np.ndarray] = {}
        self._texts: dict[str, np.ndarray] = {}

    @cached_property
    def terminator(self) -> np.ndarray:
        return self.layout.terminator(self.tokenizer, self._template_options)

    def ids(self, text: str) -> np.ndarray:
        """`text` tokenised on its own, as a continuation."""
        if text not in self._texts:
            self._texts[text] = encode_continuation(self.tokenizer, checked(text)).ids
        return self._texts[text]

    def opening(self, prompt_ids: np.ndarray) -> str:
        """The text that opens the reasoning, unless the chat template has written it."""
        tag = self.layout.open_tag
        return "" if self._decode(prompt_ids).text.rstrip().endswith(tag) else f"{tag}\n"

    def sample(self, prompt: Any, completion: Any, reference: Any, task_type: str | None = None) -> Sample:
        prompt_ids = self._prompt(prompt)
        reference_ids, reference_text = self._reference(reference)
        completion_ids, decoded = self._completion(completion, prompt_ids)
        text, starts, ends = self._without_stops(completion_ids, decoded)
        spans = self.layout.split(text)
        reasoning, answer = text[spans.reasoning], text[spans.answer]
        steps = split_steps(reasoning)
        edges = [spans.reasoning.start + step.start for step in steps] + [spans.reasoning.stop]

        def holding(span: slice) -> range:
            return range(ends.searchsorted(span.start, "right"), starts.searchsorted(span.stop, "left"))

        return Sample(
            ids=np.concatenate([prompt_ids, completion_ids]),
            prompt_length=len(prompt_ids),
            length=len(prompt_ids) + len(starts),
            reference=reference_ids,
            reference_text=reference_text,
            task_type=task_type,
            text=text,
            closed=spans.closed,
            reasoning=reasoning,
            steps=[reasoning[step] for step in steps],
            answer=answer,
            cuts=(len(prompt_ids) + ends.searchsorted(edges, "right")).tolist(),
            end=len(prompt_ids) + holding(spans.answer if answer else spans.tagged).stop,
            reasoning_tokens=len(holding(spans.tagged)),
            answer_tokens=len(holding(spans.answer)) if answer else 0,
            encoder=self,
        )

    def _prompt(self, prompt: Any) -> np.ndarray:
        if not isinstance(prompt, str) and not is_messages(prompt):
            ids = encode_prompt(self.tokenizer, prompt)
        elif (key := repr(prompt)) in self._prompts:
            ids = self._prompts[key]
        else:
            ids = self._prompts[key] = encode_prompt(
                self.tokenizer, prompt, system_prompt=self._system_prompt, chat_template_kwargs=self._template_options
            )
        if not len(ids):
            raise ValueError("expected a prompt of at least one token, got none")
        return ids

    def _reference(self, reference: Any) -> tuple[np.ndarray, str]:
        ids = self.ids(reference) if isinstance(reference, str) else as_ids(reference, "a reference that is not text")
        if not len(ids):
            raise ValueError("expected a reference of at least one token, got an empty one")
        return ids, reference if isinstance(reference, str) else self._decode(ids).text

    def _completion(self, completion: Any, prompt_ids: np.ndarray) -> tuple[np.ndarray, Decoded]:
        if is_messages(completion):
            completion = self._message_text(completion, prompt_ids)
        if isinstance(completion, str):
            encoded = encode_continuation(self.tokenizer, checked(completion))
            return encoded.ids, Decoded(completion, encoded.starts, encoded.ends)
        ids = as_ids(completion, "a completion that is neither text nor messages")
        return ids, self._decode(ids)

    def _message_text(self, messages: Any, prompt_ids: np.ndarray) -> str:
        """The text that the policy wrote. A server that parses reasoning has moved it to a field of its own."""
        if len(messages) != 1:
            raise ValueError(f"expected one message as the completion, got {len(messages)}")
        content = messages[0].get("content") or ""
        reasoning = next(filter(None, map(messages[0].get, ("reasoning_content", "reasoning", "thinking"))), "")
        if not isinstance(content, str) or not isinstance(reasoning, str):
            raise ValueError(f"expected text in the completion's message, got {messages[0]!r:.60}")
        if not reasoning:
            return content
        closing = f"\n{self.layout.close_tag}\n\n"
        return self.opening(prompt_ids) + reasoning.strip("\n") + closing + content.lstrip("\n")

    def _without_stops(self, ids: np.ndarray, decoded: Decoded) -> Decoded:
        """Cuts the stop tokens and padding off the end, with any white space among them."""
        text, starts, ends = decoded
        kept = len(ids)
        for index in reversed(range(len(ids))):
            if ids[index] in self._stops:
                kept = index
            elif text[starts[index] : ends[index]].strip():
                break
        return decoded if kept == len(ids) else Decoded(text[: starts[kept]], starts[:kept], ends[:kept])
