"""Steps, keywords, formats and decoding."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opera_kernels import rewards
from opera_kernels.scoring import encode_continuation
from tests.rewards import by_hand
from tests.rewards.by_hand import ids

FRAGMENTS = ["\n", "\n\n", "\r\n", " ", "\t", "\u3000", "\u2028", "<think>", "</think>", "<answer>", "</answer>", "但"]
texts = st.lists(st.sampled_from([*FRAGMENTS, "Wait", "<|im_end|>", "😀"]) | st.text(max_size=3), max_size=25).map(
    "".join
)


@pytest.fixture(scope="module")
def sentencepiece():
    """Llama 2's kind of tokenizer: a marker for spaces, one added before a text, and byte fallback."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@given(texts)
def test_steps_are_the_runs_of_lines_that_are_not_blank(text):
    paragraphs = [""]
    for line in text.split("\n"):
        if line.strip():
            paragraphs[-1] += line + "\n"
        else:
            paragraphs.append("")
    assert [text[span] for span in rewards.split_steps(text)] == [p.strip() for p in paragraphs if p]


@given(texts, st.sampled_from(["think", "answer"]))
def test_any_text_gives_ordered_cuts_and_the_same_sample_as_its_ids(tokenizer, text, form):
    encoder = rewards.Encoder(tokenizer, rewards.Format(form))
    sample, sampled = (encoder.sample("p", completion, "r") for completion in (text, ids(tokenizer, text)))
    assert len(sample.cuts) == len(sample.steps) + 1
    edges = [sample.prompt_length, *sample.cuts, len(sample.ids)]
    assert edges == sorted(edges)
    assert sample.prompt_length <= sample.end <= len(sample.ids)
    for name in ("cuts", "end", "steps", "answer", "closed", "reasoning_tokens", "answer_tokens"):
        assert getattr(sample, name) == getattr(sampled, name)


@given(st.lists(st.sampled_from(["\n", "\n\n", " ", "Wait", "但", "😀", "a"]), max_size=20).map("".join))
def test_contexts_end_before_each_step(tokenizer, reasoning):
    completion = f"<think>{reasoning}</think>\n\n答😀 \n"
    sample = rewards.Encoder(tokenizer, rewards.Format()).sample(by_hand.PROMPT, completion, "r")
    steps, contexts, whole = by_hand.contexts(tokenizer, completion)
    assert sample.steps == steps
    assert [sample.ids[:cut].tolist() for cut in [*sample.cuts, sample.end]] == [*contexts, whole]


@pytest.mark.parametrize(
    "step", ["Wait", "oh, BUT.", "hm", "Hmmmm…", "however,", "Let me think", "好but好", "_wait_", "a但b", "让我想想"]
)
def test_keywords_are_found(step):
    assert rewards.keyword_pattern().search(step)


@pytest.mark.parametrize("step", ["button", "rebut", "awaiting", "ohm", "hmmx", "let me thinker", "début", "等"])
def test_parts_of_words_are_not_keywords(step):
    assert not rewards.keyword_pattern().search(step)


def test_own_keywords_are_plain_text():
    pattern = rewards.keyword_pattern(("a.c", "(?"))
    assert [bool(pattern.search(step)) for step in ("A.C", "abc", "x(?y", "wait")] == [True, False, True, False]


@pytest.mark.parametrize(
    "form, text, closed, reasoning, answer",
    [
        ("think", "x<think>a</think> b </think>\n", True, "a", "b </think>"),
        ("think", "a</think>b<think>c", True, "a", "b<think>c"),
        ("think", "<think>a", False, "a", ""),
        ("answer", "<think>a</think>\n<answer> b </answer>c", True, "a", "b"),
        ("answer", "<think><answer>b</answer></think>", True, "<answer>b</answer>", ""),
        ("answer", "<think>a</think><answer>b", True, "a", ""),
        ("answer", "a<answer>b</answer>", False, "a<answer>b</answer>", ""),
    ],
)
def test_formats(form, text, closed, reasoning, answer):
    layout = rewards.Format(form)
    spans = layout.split(text)
    assert (spans.closed, text[spans.reasoning], text[spans.answer]) == (closed, reasoning, answer)
    joined = layout.join("r", "a")
    assert [joined[span] for span in (layout.split(joined).reasoning, layout.split(joined).answer)] == ["r", "a"]


@given(texts.filter(lambda text: "▁" not in text))
def test_decoding_gives_the_tokenizer_s_own_offsets(tokenizer, sentencepiece, text):
    for own in (tokenizer, sentencepiece):
        encoded = encode_continuation(own, text)
        decoded = rewards.Decoder(own)(encoded.ids)
        assert decoded.text == text
        assert decoded.ends.tolist() == encoded.ends.tolist()
        assert decoded.starts.tolist() == encoded.starts.tolist()


@given(st.lists(st.integers(0, 415), max_size=40))
def test_any_ids_decode(tokenizer, tokens):
    decoded = rewards.Decoder(tokenizer)(tokens)
    assert decoded.text.replace("\ufffd", "") == tokenizer.decode(tokens).replace("\ufffd", "")
    assert (decoded.starts <= decoded.ends).all() and (np.diff(decoded.ends) >= 0).all()
    assert not tokens or decoded.ends[-1] == len(decoded.text)


def test_decoding_asks_the_tokenizer_once_per_distinct_token(tokenizer, monkeypatch):
    decoder, calls, decode = rewards.Decoder(tokenizer), [], tokenizer.decode
    monkeypatch.setattr(
        type(tokenizer), "decode", lambda _, own, **options: calls.append(own) or decode(own, **options)
    )
    tokens = ids(tokenizer, "😀")
    assert decoder(tokens * 5000).text == "😀" * 5000
    assert len(calls) == len(set(tokens))
