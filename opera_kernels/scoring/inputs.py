"""Turns the many forms in which callers hold contexts and references into arrays of ids."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from opera_kernels.scoring.branches import Ids
from opera_kernels.scoring.models import unwrap
from opera_kernels.scoring.text import encode_context, encode_continuation

TokenIds = Sequence[int] | Tensor | np.ndarray
Item = TokenIds | str
Batch = Sequence[Item] | Mapping[str, Any] | Tensor | np.ndarray


def as_ids(item: TokenIds, name: str) -> Ids:
    expected = f"expected {name} to be a list or 1-D tensor of integer ids"
    if isinstance(item, Tensor) and item.is_floating_point():
        raise TypeError(f"{expected}, got {item.dtype}")
    try:
        array = item.numpy(force=True) if isinstance(item, Tensor) else np.asarray(item)
    except ValueError:
        raise TypeError(f"{expected}, got nested lists") from None
    if array.ndim != 1:
        raise TypeError(f"{expected}, got {f'shape {array.shape}' if array.ndim else type(item).__name__}")
    if len(array) and array.dtype.kind not in "iu":
        raise TypeError(f"{expected}, got {array.dtype.name} items")
    return array.astype(np.int64)


def is_table(batch: Any) -> bool:
    return isinstance(batch, Mapping) or (isinstance(batch, Tensor | np.ndarray) and batch.ndim > 1)


def table_rows(batch: Any, kind: str, model: Any, tokenizer: Any) -> list[Ids]:
    """The rows of a tokenizer's output or of a 2-D array, refused if padding or an added BOS would be scored."""
    inner = unwrap(model) if isinstance(model, nn.Module) else None
    sources = [tokenizer, getattr(inner, "generation_config", None), inner and inner.config.get_text_config()]
    bos, eos, pad = (_special_ids(sources, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id"))
    if isinstance(batch, Mapping):
        rows = _masked_rows(batch, kind)
    else:
        rows = _rows(batch, kind)
        _check_unpadded(rows, kind, pad, eos)
    if kind == "reference" and rows and all(len(row) and row[0] in bos for row in rows):
        raise ValueError(
            f"every reference starts with the BOS id {rows[0][0]}: tokenise them with add_special_tokens=False, "
            "or pass a list of rows if that id is meant"
        )
    return rows


class Reader:
    """Reads the arguments of one call. Text needs the tokenizer."""

    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        self.inner, self.tokenizer = unwrap(model), tokenizer

    def context(self, item: Item, name: str) -> Ids:
        return encode_context(self._tokenizer(name), item) if isinstance(item, str) else as_ids(item, name)

    def reference(self, item: Item, name: str) -> Ids:
        return encode_continuation(self._tokenizer(name), item).ids if isinstance(item, str) else as_ids(item, name)

    def contexts(self, batch: Batch) -> list[Ids]:
        if _is_one_item(batch):
            raise TypeError("expected a sequence of contexts, got a single one: pass [context]")
        return self._batch(batch, "context", self.context)

    def references(self, batch: Any, count: int) -> list[Ids]:
        if _is_one_item(batch):
            return [self.reference(batch, "the reference")] * count
        references = self._batch(batch, "reference", self.reference)
        if len(references) != count:
            raise ValueError(f"expected one reference, or one for each of {count} contexts, got {len(references)}")
        return references

    def steps(self, steps: Sequence[Item]) -> tuple[Ids, Ids]:
        """The tokens of all steps, and how many of them lie within the first 0, 1, … steps."""
        if _is_one_item(steps):
            raise TypeError("expected a sequence of steps, got a single one: pass [step]")
        texts = [step for step in steps if isinstance(step, str)]
        if not texts:
            parts = [as_ids(step, f"step {index}") for index, step in enumerate(steps)]  # type: ignore[arg-type]
            return np.concatenate([as_ids([], "steps"), *parts]), np.cumsum([0, *map(len, parts)])
        if len(texts) != len(steps):
            raise TypeError("expected the steps to be all strings or all ids, got a mixture")
        ids, _, ends = encode_continuation(self._tokenizer("step 0"), "".join(texts))
        return ids, np.searchsorted(ends, np.cumsum([0, *map(len, texts)]), side="right")

    def _batch(self, batch: Any, kind: str, read: Callable[[Item, str], Ids]) -> list[Ids]:
        if is_table(batch):
            return table_rows(batch, kind, self.inner, self.tokenizer)
        if not isinstance(batch, Iterable):
            raise TypeError(f"expected a sequence of {kind}s, got {type(batch).__name__}")
        # A group repeats its prompt and reference. Each is read once, and its branches then hold the same array.
        items, known = list(batch), {}
        keys = [item if isinstance(item, str) else id(item) for item in items]
        for index, (key, item) in enumerate(zip(keys, items, strict=True)):
            if key not in known:
                known[key] = read(item, f"{kind} {index}")
        return [known[key] for key in keys]

    def _tokenizer(self, name: str) -> Any:
        if self.tokenizer is None:
            raise TypeError(f"{name} is text, which needs tokenizer=")
        return self.tokenizer


def _is_one_item(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim < 2
    if isinstance(value, str):
        return True
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], numbers.Number)


def _special_ids(sources: list[Any], name: str) -> set[int]:
    values = (getattr(source, name, None) for source in sources)
    return {int(token) for value in values if value is not None for token in np.ravel(value)}


def _masked_rows(batch: Mapping[str, Any], kind: str) -> list[Ids]:
    if not {"input_ids", "attention_mask"} <= batch.keys():
        raise ValueError(f"expected the {kind}s to have input_ids and attention_mask, got {list(batch)}")
    rows, masks = _rows(batch["input_ids"], kind), _on_host(batch["attention_mask"])
    if [len(row) for row in rows] != [len(mask) for mask in masks]:
        raise ValueError(f"expected the attention_mask of the {kind}s to have the shape of their input_ids")
    return [row[np.asarray(mask, dtype=bool)] for row, mask in zip(rows, masks, strict=True)]


def _check_unpadded(rows: list[Ids], kind: str, pad: set[int], eos: set[int]) -> None:
    for index, row in enumerate(rows):
        # A model without a pad id is padded with its EOS. One of those at the start may be a BOS, as in GPT-2.
        suspects = pad & {*row[:1], *row[-1:]} if pad else eos & {*row[-1:], *set(row[:1]) & set(row[1:2])}
        if suspects:
            raise ValueError(
                f"{kind} {index} starts or ends in the pad id {suspects.pop()}: pass the tokenizer's output with "
                "its attention_mask, or a list of rows if that id is meant"
            )


def _rows(batch: Any, kind: str) -> list[Ids]:
    return [as_ids(row, f"{kind} {index}") for index, row in enumerate(_on_host(batch))]


def _on_host(batch: Any) -> Any:
    return batch.cpu() if isinstance(batch, Tensor) else batch
