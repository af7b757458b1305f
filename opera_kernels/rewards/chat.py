"""What a tokenizer's chat template decides: the ids of a prompt, and the tokens that end a turn."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opera_kernels.scoring import as_ids, encode_context, unwrap


def is_messages(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and all(isinstance(item, Mapping) for item in value)


def checked(text: str) -> str:
    """Refuses a lone surrogate by name. JSON can hold one, and the tokenizer's own error does not say what is wrong."""
    text.encode()
    return text


def encode_prompt(
    tokenizer: Any,
    prompt: Any,
    *,
    system_prompt: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """The ids after which the policy writes. A string is one user message; ids are taken as they are.

    `system_prompt` serves the prompts that have no system message of their own.
    """
    if not isinstance(prompt, str) and not is_messages(prompt):
        return as_ids(prompt, "a prompt that is neither text nor messages")
    if not _has_template(tokenizer, chat_template_kwargs):
        if not isinstance(prompt, str):
            raise ValueError("expected a string as the prompt, since the tokenizer has no chat template; got messages")
        return encode_context(tokenizer, checked(f"{system_prompt}\n\n{prompt}" if system_prompt else prompt))
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if system_prompt and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    text = _render(tokenizer, messages, {"add_generation_prompt": True, **(chat_template_kwargs or {})})
    # The template writes any BOS itself.
    return np.array(tokenizer.encode(text, add_special_tokens=False, verbose=False), dtype=np.int64)


def end_of_turn(tokenizer: Any, chat_template_kwargs: Mapping[str, Any] | None = None) -> int | None:
    """The token that ends an assistant turn in the chat template, else EOS."""
    if _has_template(tokenizer, chat_template_kwargs):
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "END OF ANSWER"}]
        text = _render(tokenizer, turns, {**(chat_template_kwargs or {}), "add_generation_prompt": False})
        added = tokenizer.added_tokens_decoder
        _, answer, tail = text.rpartition("END OF ANSWER")
        for token in tokenizer.encode(tail if answer else "", add_special_tokens=False):
            if token in added and token != tokenizer.unk_token_id and added[token].content.strip():
                return token
    return tokenizer.eos_token_id


def stop_ids(
    tokenizer: Any, model: Any = None, chat_template_kwargs: Mapping[str, Any] | None = None
) -> frozenset[int]:
    """The tokens that end a completion: EOS, the end of a turn, and those of the model's generation config."""
    config = getattr(unwrap(model), "generation_config", None) if model is not None else None
    declared = getattr(config, "eos_token_id", None)
    tokens = [tokenizer.eos_token_id, end_of_turn(tokenizer, chat_template_kwargs)]
    tokens += declared if isinstance(declared, list | tuple) else [declared]
    return frozenset(token for token in tokens if token is not None)


def special_ids(tokenizer: Any, *, but: str) -> set[int]:
    """The special tokens, apart from the unknown token and those that occur in the text `but`."""
    added = tokenizer.added_tokens_decoder.items()
    return {id_ for id_, token in added if token.special and token.content not in but} - {tokenizer.unk_token_id}


def _has_template(tokenizer: Any, chat_template_kwargs: Mapping[str, Any] | None) -> bool:
    return bool(tokenizer.chat_template or (chat_template_kwargs or {}).get("chat_template"))


def _render(tokenizer: Any, messages: list[Any], options: Mapping[str, Any]) -> str:
    from jinja2 import TemplateError

    try:
        return checked(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except TemplateError as error:
        raise ValueError(f"the chat template refuses these messages: {error}") from error
