"""The text of sampled token ids, with each token's place in it.

Decoding ever longer prefixes takes quadratic time, and decoding tokens one by one breaks the characters that span
several. So each distinct token is turned into its bytes once, and the offsets follow from UTF-8's character widths.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from opera_kernels.scoring import encode_continuation

_REPLACEMENT = "\ufffd"
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_INVALID_BYTE = re.compile("[\udc80-\udcff]")  # What the "surrogateescape" handler makes of one.


class Decoded(NamedTuple):
    """Token i holds `text[starts[i]:ends[i]]`. Each piece of a split character holds all of that character."""

    text: str
    starts: np.ndarray
    ends: np.ndarray


class Decoder:
    """Decodes any ids. Special tokens are kept, an id beyond the tokenizer has no text, an invalid byte is U+FFFD."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._size = len(tokenizer)
        # A token is decoded after an anchor, because SentencePiece drops the leading space of a text.
        self._anchor = encode_continuation(tokenizer, "a").ids.tolist()
        self._anchor_length = len(self._decode(self._anchor))
        self._bytes: dict[int, bytes] = {}

    def __call__(self, ids: Any) -> Decoded:
        tokens = np.asarray(ids, dtype=np.int64).tolist()
        self._bytes.update({token: self._token_bytes(token) for token in set(tokens).difference(self._bytes)})
        pieces = [self._bytes[token] for token in tokens]
        text = b"".join(pieces).decode(errors="surrogateescape")
        token_edges = np.cumsum([0, *map(len, pieces)])
        character_edges = np.append(0, _utf8_widths(text).cumsum())
        starts = character_edges.searchsorted(token_edges[:-1], "right") - 1
        ends = character_edges.searchsorted(token_edges[1:], "left")
        return Decoded(_INVALID_BYTE.sub(_REPLACEMENT, text), starts, ends)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _token_bytes(self, token: int) -> bytes:
        if not 0 <= token < self._size:  # A model's head is often wider than its tokenizer.
            return b""
        text = self._decode([*self._anchor, token])[self._anchor_length :]
        if _REPLACEMENT not in text:
            return text.encode()
        # Part of a character: only the token's name in the vocabulary tells which bytes.
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        name = self._tokenizer.convert_ids_to_tokens(token)
        if fallback := _BYTE_FALLBACK.fullmatch(name):
            return bytes.fromhex(fallback[1])
        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        return bytes(byte_of[letter] for letter in name) if byte_of.keys() >= set(name) else text.encode()


def _utf8_widths(text: str) -> np.ndarray:
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4")
    widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], points, "right")
    return np.where((points >= 0xDC80) & (points <= 0xDCFF), 1, widths)
