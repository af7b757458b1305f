"""The steps of a reasoning trace, and the keywords that mark a step as a reflection."""

import re
from functools import lru_cache

KEYWORDS = ("wait", "but", "hmm", "however", "let me think", "但", "不过", "然而", "嗯", "等等", "等一下", "让我想想")
STEP_SEPARATOR = re.compile(r"\n\s*\n")

_LATIN = "[A-Za-zÀ-ÖØ-öø-ɏḀ-ỿ]"  # With accents, or "début" would hold "but".


def stripped(text: str, start: int, stop: int) -> slice:
    """The span of `text[start:stop]` without its outer white space."""
    kept = text[start:stop].rstrip()
    stop = start + len(kept)
    return slice(stop - len(kept.lstrip()), stop)


def split_steps(text: str) -> list[slice]:
    """The spans of the non-empty paragraphs, each from its first to its last non-space character."""
    edges = [0, *(edge for gap in STEP_SEPARATOR.finditer(text) for edge in gap.span()), len(text)]
    spans = (stripped(text, start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True))
    return [span for span in spans if span.start < span.stop]


@lru_cache
def keyword_pattern(keywords: tuple[str, ...] = KEYWORDS) -> re.Pattern[str]:
    """Matches any keyword in any letter case. No Latin letter may touch one of the keyword's own."""
    return re.compile("|".join(map(_keyword_regex, keywords)), re.IGNORECASE)


def keywords_of(reward: object) -> re.Pattern[str]:
    """The pattern of a reward's own keywords, or of the default ones for a reward without that option."""
    return keyword_pattern(tuple(getattr(reward, "keywords", KEYWORDS)))


def _keyword_regex(keyword: str) -> str:
    before = f"(?<!{_LATIN})" if re.match(_LATIN, keyword[0]) else ""
    after = f"(?!{_LATIN})" if re.match(_LATIN, keyword[-1]) else ""
    return before + ("hm+" if keyword.lower() == "hmm" else re.escape(keyword)) + after
