"""Text to token ids, for text that starts a sequence and for text that continues one."""

import copy
import json
import weakref
from typing import Any, NamedTuple

import numpy as np

from opera_kernels.scoring.branches import Ids

# For each tokenizer: its size, since adding tokens outdates the copy, and the copy that continues a text.
_CONTINUING: weakref.WeakKeyDictionary[Any, tuple[int, Any]] = weakref.WeakKeyDictionary()


class Encoded(NamedTuple):
    """Token i covers `text[starts[i] : ends[i]]`. Each piece of a split character covers all of it."""

    ids: Ids
    starts: Ids
    ends: Ids


def encode_context(tokenizer: Any, text: str) -> Ids:
    """`text` after the tokenizer's usual BOS, unless it starts with one. Empty text is the BOS alone."""
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    bos = tokenizer.bos_token_id
    if bos is not None and ids[:1] != [bos] and (not ids or tokenizer.encode("a")[:1] == [bos]):
        ids = [bos, *ids]
    return np.array(ids, dtype=np.int64)


def encode_continuation(tokenizer: Any, text: str) -> Encoded:
    """`text` with no special tokens, and without the space that SentencePiece puts before a text of its own."""
    if not getattr(tokenizer, "is_fast", False):
        raise TypeError(f"expected a fast tokenizer, which knows its tokens' offsets, got {type(tokenizer).__name__}")
    encoding = _continuing(tokenizer)(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = np.maximum.accumulate(np.array(encoding["offset_mapping"], dtype=np.int64).reshape(-1, 2)).T
    return Encoded(np.array(encoding["input_ids"], dtype=np.int64), starts, ends)


def _continuing(tokenizer: Any) -> Any:
    """The tokenizer, or a copy of it that neither adds a leading space nor trims spaces from offsets."""
    backend = tokenizer.backend_tokenizer
    stages = [
        json.loads(stage.__getstate__()) for stage in (backend.normalizer, backend.pre_tokenizer) if stage is not None
    ]
    trims = backend.post_processor is not None and b'"trim_offsets":true' in backend.post_processor.__getstate__()
    if _without_prefix(stages) == stages and not trims:
        return tokenizer
    size, continuing = _CONTINUING.get(tokenizer, (0, None))
    if size != len(tokenizer):
        settings = json.loads(backend.to_str()) | {"post_processor": None}
        for stage in ("normalizer", "pre_tokenizer"):
            settings[stage] = _without_prefix(settings[stage])
        continuing = copy.copy(tokenizer)
        continuing._tokenizer = type(backend).from_str(json.dumps(settings))
        _CONTINUING[tokenizer] = len(tokenizer), continuing
    return continuing


def _without_prefix(stage: Any) -> Any:
    """The settings of a normalizer or pre-tokenizer, with each of the three ways to add a space turned off."""
    match stage:
        case {"type": "Prepend"}:
            return {"type": "Sequence", "normalizers": []}
        case {"type": "Metaspace"}:
            return stage | {"prepend_scheme": "never"}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return stage | {"add_prefix_space": False}
        case dict():
            return {name: _without_prefix(value) for name, value in stage.items()}
        case list():
            return [_without_prefix(value) for value in stage]
    return stage
