"""The forms that `ref_logprob` and `step_logprobs` take and give, and what they refuse."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import opera_kernels as ok
from opera_kernels.scoring import encode_context, encode_continuation
from tests.scoring.compare import (
    CONTEXTS,
    PAIRS,
    REFERENCES,
    TRUNK,
    assert_same_gradients,
    assert_same_values,
    gradients,
    ours,
    plain,
)
from tests.tiny import plain_logprobs, tiny_model, tiny_tokenizer


def sums(model, contexts, references):
    return torch.stack([plain_logprobs(model, *pair).sum() for pair in zip(contexts, references, strict=True)])


def test_importing_needs_torch_alone_and_registers_the_ops():
    code = (
        "import sys, opera_kernels, torch; torch.ops.opera_kernels.tree_attention;"
        "assert not {'transformers', 'opera_kernels.kernels'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_reductions_and_temperature(model):
    expected = [plain_logprobs(model, *pair, temperature=0.5) for pair in PAIRS]
    for reduction in ("sum", "mean"):
        actual = ok.ref_logprob(model, CONTEXTS, REFERENCES, reduction=reduction, temperature=0.5)
        reduced = torch.stack([getattr(values, reduction)() for values in expected])
        assert_same_values(actual, reduced)
    assert_same_gradients(gradients(model, actual), gradients(model, reduced))


def test_entropy_and_its_gradient(model):
    expected = []
    for context, reference in PAIRS:
        logits = model(torch.tensor([context + reference[:-1]])).logits[0, len(context) - 1 :]
        expected.append(torch.distributions.Categorical(logits=logits).entropy())
    logprobs, entropy = map(torch.cat, ok.ref_logprob_and_entropy(model, CONTEXTS, REFERENCES, reduction="none"))
    assert_same_values(entropy, torch.cat(expected))
    assert_same_gradients(gradients(model, logprobs + entropy), gradients(model, plain(model) + torch.cat(expected)))


@pytest.mark.parametrize("form", [list, tuple, torch.tensor, lambda ids: np.array(ids, dtype=np.int32)])
def test_items_in_any_form_and_one_reference_for_all(model, form):
    actual = ok.ref_logprob(model, [form(context) for context in CONTEXTS], form([5, 6]))
    assert_same_values(actual, sums(model, CONTEXTS, [[5, 6]] * len(CONTEXTS)))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tensors", ["pt", None])
def test_padded_tokenizer_output(model, tokenizer, side, tensors):
    texts = ["add", "the user asks for a short story"]
    padded = tokenizer(texts, padding=True, padding_side=side, return_tensors=tensors)
    bare = tokenizer(texts, padding=True, padding_side=side, return_tensors=tensors, add_special_tokens=False)
    rows = tokenizer(texts).input_ids
    assert_same_values(ok.ref_logprob(model, padded, bare), sums(model, rows, [row[1:] for row in rows]))
    with pytest.raises(ValueError, match="every reference starts with the BOS id 1"):
        ok.ref_logprob(model, padded, padded)
    with pytest.raises(ValueError, match="context 0 starts or ends in the pad id 0"):
        ok.ref_logprob(model, torch.as_tensor(padded.input_ids), [5])


def test_a_bare_tensor_without_padding(model):
    rows = [TRUNK[:4], TRUNK[4:8]]
    assert_same_values(ok.ref_logprob(model, torch.tensor(rows), torch.tensor(rows)), sums(model, rows, rows))


@pytest.mark.parametrize("padded", [[5, 6, 2], [2, 2, 5]])
def test_a_model_without_a_pad_id_is_padded_with_eos(padded):
    with pytest.raises(ValueError, match="context 1 starts or ends in the pad id 2"):
        ok.ref_logprob(tiny_model(pad_token_id=None), torch.tensor([[2, 4, 5], padded]), [5])


def test_no_contexts(model):
    assert ok.ref_logprob(model, [], []).shape == (0,)
    assert ok.ref_logprob(model, [], [5], reduction="none") == []


def test_text_gets_one_bos_and_splits_where_the_caller_split_it(model, tokenizer):
    def bare(text):
        return tokenizer.encode(text, add_special_tokens=False)

    assert len(bare("football")) == 1
    actual = ok.ref_logprob(model, ["foot", "<s>foot", ""], "ball", tokenizer=tokenizer)
    assert_same_values(actual, sums(model, [[1, *bare("foot")]] * 2 + [[1]], [bare("ball")] * 3))


def test_a_tokenizer_that_adds_no_bos(model):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = None
    assert encode_context(tokenizer, "add").tolist() == tokenizer.encode("add", add_special_tokens=False)
    assert encode_context(tokenizer, "").tolist() == [1]
    tokenizer.bos_token = None
    with pytest.raises(ValueError, match="context 0 is empty"):
        ok.ref_logprob(model, [""], "ball", tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("space", "stage", "value"),
    [
        ("▁", "pre_tokenizer", pre_tokenizers.Metaspace(prepend_scheme="first")),
        ("▁", "normalizer", normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])),
        ("Ġ", "pre_tokenizer", pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=True)])),
    ],
)
def test_a_continuation_gets_no_added_space(space, stage, value):
    core = Tokenizer(models.BPE({space: 0, "a": 1, "b": 2}, []))
    setattr(core, stage, value)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    ids, _, ends = encode_continuation(tokenizer, "a b")
    assert (ids.tolist(), ends.tolist()) == ([1, 0, 2], [1, 2, 3])
    assert encode_continuation(tokenizer, " a").ids.tolist() == [0, 1]
    assert tokenizer.encode("a") == [0, 1]
    tokenizer.add_tokens(["<think>"])
    assert encode_continuation(tokenizer, "<think>a").ids.tolist() == [3, 1]


def test_offsets_keep_their_spaces():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    _, starts, ends = encode_continuation(tokenizer, "add the é")
    assert list(zip(starts, ends, strict=True))[-4:] == [(3, 7), (7, 8), (8, 9), (8, 9)]
    assert [len(array) for array in encode_continuation(tokenizer, "")] == [0, 0, 0]


def test_steps_as_ids(model):
    actual = ok.step_logprobs(model, TRUNK[:2], [TRUNK[2:5], [], TRUNK[5:]], [5, 6])
    assert_same_values(actual, sums(model, [TRUNK[:cut] for cut in (2, 5, 5, 12)], [[5, 6]] * 4))
    assert_same_values(ok.step_logprobs(model, TRUNK, [], [5, 6]), actual[-1:])


def test_steps_as_text_are_tokenised_joined(model, tokenizer):
    actual = ok.step_logprobs(model, [1], ["about foot", "ball", "."], [5], tokenizer=tokenizer)
    texts = ["", "about", "about football", "about football."]
    assert_same_values(actual, sums(model, tokenizer(texts).input_ids, [[5]] * 4))


@pytest.mark.parametrize(
    ("contexts", "references", "options", "error", "message"),
    [
        ([[3], []], [5], {}, ValueError, "context 1 is empty"),
        ([[3], [4]], [[5], []], {}, ValueError, "reference 1 is empty"),
        ([[3], [416]], [5], {}, ValueError, "context 1 holds id 416, outside the model's vocabulary of 416"),
        ([[3]], [[-100]], {}, ValueError, "reference 0 holds id -100"),
        ([[3] * 7], [4, 5, 6], {}, ValueError, "take 10 positions, but the model has 8"),
        ([[3], [4]], [[5]] * 3, {}, ValueError, "each of 2 contexts, got 3"),
        ([3, 4], [5], {}, TypeError, "got a single one"),
        ("text", [5], {}, TypeError, "got a single one"),
        (None, [5], {}, TypeError, "sequence of contexts, got NoneType"),
        (["text"], [5], {}, TypeError, "context 0 is text, which needs tokenizer="),
        ([[3.5]], [5], {}, TypeError, "context 0 .* got float64"),
        ([torch.ones(2).bfloat16()], [5], {}, TypeError, "context 0 .* got torch.bfloat16"),
        ([[[3], [4, 5]]], [5], {}, TypeError, "context 0 .* got nested lists"),
        ([torch.tensor([[3, 4]])], [5], {}, TypeError, r"context 0 .* got shape \(1, 2\)"),
        ({"input_ids": [[3]]}, [5], {}, ValueError, "attention_mask"),
        ([[3]], [5], {"shift": True}, TypeError, "ref_logprob on a model: .* 'shift'"),
        ([[3]], [5], {"reduction": "max"}, ValueError, "got 'max'"),
        ([[3]], [5], {"temperature": 0}, ValueError, "temperature, got 0"),
        ([[3]], [5], {"max_tokens": 0}, ValueError, "max_tokens .* got 0"),
    ],
)
def test_bad_input_is_named(contexts, references, options, error, message):
    with pytest.raises(error, match=message):
        ok.ref_logprob(tiny_model(max_position_embeddings=8), contexts, references, **options)


def test_the_last_position_can_be_used():
    model = tiny_model("gpt2", max_position_embeddings=8)
    assert_same_values(ours(model, [([3] * 5, [4, 5, 6])]), plain(model, [([3] * 5, [4, 5, 6])]))


def test_a_model_without_a_head_is_refused(model):
    for wrong in (model.model, "some/name"):
        with pytest.raises(TypeError, match="expected a Hugging Face causal language model"):
            ok.ref_logprob(wrong, [[3]], [5])


@pytest.mark.parametrize("shift", [True, False])
def test_from_logits(shift):
    torch.manual_seed(0)
    logits, labels = torch.randn(3, 5, 11, requires_grad=True), torch.randint(11, (3, 5))
    labels[0, :2] = labels[2] = -100
    seen, targets = (logits[:, :-1], labels[:, 1:]) if shift else (logits, labels)
    expected = -torch.nn.functional.cross_entropy(seen.transpose(1, 2), targets, reduction="none")

    per_token, entropy = ok.ref_logprob_and_entropy(logits, labels, shift=shift, reduction="none")
    torch.testing.assert_close(per_token, torch.nn.functional.pad(expected, (int(shift), 0)))
    expected_entropy = torch.distributions.Categorical(logits=seen).entropy() * (targets != -100)
    torch.testing.assert_close(entropy[:, int(shift) :], expected_entropy)
    mean = ok.ref_logprob(logits, labels, shift=shift, reduction="mean")
    torch.testing.assert_close(mean, expected.sum(1) / torch.tensor([3, 5 - shift, 1]))
    total = ok.ref_logprob(logits=logits, references=labels, shift=shift)
    torch.testing.assert_close(torch.autograd.grad(total.sum(), logits), torch.autograd.grad(expected.sum(), logits))


def test_logits_need_shift_and_matching_shapes():
    logits, labels = torch.zeros(2, 3, 7), torch.zeros(2, 3, dtype=torch.int64)
    with pytest.raises(TypeError, match="expected shift=True"):
        ok.ref_logprob(logits, labels)
    with pytest.raises(ValueError, match=r"got \[2, 3, 7\] and \[2, 2\]"):
        ok.ref_logprob(logits, labels[:, 1:], shift=False)
