"""From prompts, completions and references to ids, groups and refusals."""

import copy

import pytest
import torch

from opera_kernels import rewards
from tests.rewards import by_hand
from tests.rewards.by_hand import PROMPT, REFERENCE, TRACES, group, ids
from tests.tiny import CHAT_TEMPLATE, tiny_model


def with_template(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


def sample_of(tokenizer, completion, prompt=PROMPT, reference=REFERENCE, **options):
    return rewards.Encoder(tokenizer, rewards.Format(), **options).sample(prompt, completion, reference)


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, None])
def test_one_bos_in_the_prompt_and_none_elsewhere(tokenizer, template):
    sample = sample_of(with_template(tokenizer, template), TRACES[0])
    assert sample.prompt.tolist() == (by_hand.prompt_ids(tokenizer) if template else [1, *ids(tokenizer, PROMPT)])
    assert [*sample.ids, *sample.bridge, *sample.target].count(tokenizer.bos_token_id) == 1


def test_system_prompt_and_template_options(tokenizer):
    tokenizer = with_template(tokenizer, CHAT_TEMPLATE + "{{ extra }}")
    options = {"system_prompt": "Think.", "chat_template_kwargs": {"extra": "!"}}
    expected = "<s><|im_start|>system\n{}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n!"
    assert tokenizer.decode(rewards.encode_prompt(tokenizer, "Hi", **options)) == expected.format("Think.")
    own = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "Hi"}]
    assert tokenizer.decode(rewards.encode_prompt(tokenizer, own, **options)) == expected.format("Mine.")
    plain = with_template(tokenizer, None)
    assert tokenizer.decode(rewards.encode_prompt(plain, "Hi", system_prompt="Think.")) == "<s>Think.\n\nHi"
    with pytest.raises(ValueError, match="no chat template"):
        rewards.encode_prompt(plain, own)


def test_a_template_that_deletes_reasoning_leaves_it_in_the_context(tokenizer):
    deleting = with_template(tokenizer, CHAT_TEMPLATE.replace("m['content']", "m['content'].split('</think>')[-1]"))
    sample = sample_of(deleting, [{"role": "assistant", "content": TRACES[0]}])
    assert sample.ids.tolist() == by_hand.prompt_ids(tokenizer) + ids(tokenizer, TRACES[0])


def test_a_template_that_prefills_the_opening_tag(model, tokenizer):
    prefilling = with_template(tokenizer, CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n"))
    (score,) = rewards.score(model, prefilling, *group(["One.\n\nTwo.\n</think>\n\n12"]))
    assert (score.status, score.steps) == ("ok", 2)
    message = [{"role": "assistant", "reasoning_content": "One.", "content": "12"}]
    assert sample_of(prefilling, message).text == "One.\n</think>\n\n12"
    assert sample_of(tokenizer, message).text == "<think>\nOne.\n</think>\n\n12"


def test_tags_may_be_special_tokens(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    opening, closing = ids(tokenizer, "<think></think>")
    sample = sample_of(tokenizer, [opening, *ids(tokenizer, "a\n\nb"), closing, *ids(tokenizer, "c"), 2])
    assert (sample.steps, sample.answer, sample.ids[sample.cuts[-1]]) == (["a", "b"], "c", closing)
    assert sample.reasoning_tokens == len(ids(tokenizer, "a\n\nb")) + 2


def test_sampled_ids_are_never_tokenised_again(tokenizer):
    spelled = [token for letter in "<think>Wait</think>foot" for token in ids(tokenizer, letter)]
    sample = sample_of(tokenizer, spelled, reference="ball")
    assert len(ids(tokenizer, "Wait")) == 1
    assert sample.ids[sample.prompt_length :].tolist() == spelled
    assert [cut - sample.prompt_length for cut in sample.cuts] == [7, 11]
    assert sample.reference.tolist() == ids(tokenizer, "ball")


def test_an_id_beyond_the_tokenizer_stays_in_the_context(model, tokenizer):
    assert len(tokenizer) <= 410 < model.config.vocab_size
    completion = [*ids(tokenizer, "a"), 410, *ids(tokenizer, "</think>b")]
    (score,) = rewards.score(model, tokenizer, *group([completion]))
    expected = by_hand.logprob(model, by_hand.prompt_ids(tokenizer) + completion, ids(tokenizer, REFERENCE))
    assert (score.status, score.steps, score.hybrid_logprob) == ("ok", 1, pytest.approx(expected, abs=1e-4))


def test_the_terminator_ends_the_template_s_turn_or_else_is_eos(tokenizer):
    other = with_template(tokenizer, CHAT_TEMPLATE.replace("<|im_end|>", " <pad><|im_end|>"))
    unmarked = with_template(tokenizer, CHAT_TEMPLATE.replace("<|im_end|>", "\n"))
    terminators = [sample_of(own, "").target[-1] for own in (other, unmarked, with_template(tokenizer, None))]
    assert terminators == [tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.eos_token_id]


def test_a_second_stop_id_is_no_answer(model, tokenizer):
    model.generation_config.eos_token_id = [2, 3]
    assert rewards.stop_ids(tokenizer, model) == {2, 3}
    assert rewards.score(model, tokenizer, *group([[*ids(tokenizer, "a</think>\n"), 3]]))[0].status == "empty_answer"


def test_groups_form_wherever_their_rows_stand(model, tokenizer):
    prompts, references = ["a", "b", "a", "a", "a", "a"], ["1", "1", "1", "2", "1", "1"]
    plan = rewards.Plan(model, tokenizer, prompts, ["c"] * 6, references, groups=[None, None, None, None, 0, "x"])
    assert plan.groups == [[0, 2], [1], [3], [4], [5]]


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"prompts": ["a", "b"], "groups": [7, 7]}, "prompt differs .* group 7"),
        ({"references": ["1", "2"], "groups": [7, 7]}, "reference differs"),
        ({"task_types": ["math", None], "groups": [7, 7]}, "task type differs"),
        ({"references": ["1", ""]}, "reference of at least one token"),
        ({"references": ["1", 12]}, "reference .* got int"),
        ({"prompts": ["a", []]}, "prompt of at least one token"),
        ({"completions": ["c", None]}, "completion .* got NoneType"),
        ({"completions": ["c", [5, 416]]}, "id 416, outside the model's vocabulary of 416"),
        ({"completions": ["c", [5, -100]]}, "id -100, outside"),
        ({"completions": ["c", [{"content": "a"}, {"content": "b"}]]}, "one message"),
        ({"completions": ["c", "a\ud800"]}, "surrogate"),
        ({"prompts": ["a", "a\ud800"]}, "surrogate"),
        ({"task_types": [None, 3]}, "task type, got 3"),
    ],
)
def test_a_bad_sample_is_named(model, tokenizer, change, cause):
    arguments = {"prompts": ["a", "a"], "completions": ["c", "c"], "references": ["1", "1"]} | change
    with pytest.raises(rewards.SampleError, match=f"sample 1: .*{cause}") as caught:
        rewards.score(model, tokenizer, **arguments)
    assert caught.value.index == 1


def test_bad_arguments_are_refused(model, tokenizer):
    with pytest.raises(ValueError, match="expected 2 references, one per completion, got 1"):
        rewards.score(model, tokenizer, ["a", "a"], ["c", "c"], ["1"])
    with pytest.raises(TypeError, match="as prompts, got str"):
        rewards.score(model, tokenizer, "ab", ["c", "c"], ["1", "1"])
    with pytest.raises(ValueError, match="expected a model"):
        rewards.score(None, tokenizer, *group(TRACES))


def test_no_samples(model, tokenizer):
    assert rewards.score(model, tokenizer, [], [], []) == []
    assert rewards.likelihood(model, tokenizer, [], [], []).shape == (0,)


def test_nan_from_the_model_is_no_score(model, tokenizer):
    model.model.norm.weight.data.fill_(float("nan"))
    with pytest.raises(FloatingPointError, match="NaN"):
        rewards.score(model, tokenizer, *group(TRACES))


@pytest.mark.parametrize("column", ["prompts", "references"])
def test_padding_is_never_scored(model, tokenizer, column):
    table = tokenizer(["add", "a short story"], add_special_tokens=False, padding=True, return_tensors="pt")
    rows = tokenizer(["add", "a short story"], add_special_tokens=False).input_ids
    arguments = {"prompts": ["a", "b"], "completions": ["c</think>d"] * 2, "references": ["e", "f"]}

    def score(batch):
        return rewards.score(model, tokenizer, **arguments | {column: batch}, reward="logprob")

    assert score(table) == score(rows)
    with pytest.raises(ValueError, match="0 starts or ends in the pad id"):
        score(table.input_ids)


def test_groups_may_be_named_by_tensors(tokenizer):
    names = list(torch.tensor([7, 7]))
    assert rewards.Plan(None, tokenizer, ["a"] * 2, ["b"] * 2, ["1"] * 2, reward="verifier", groups=names).groups == [
        [0, 1]
    ]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_each_servers_name_for_the_reasoning(tokenizer, field):
    completion = [{"role": "assistant", "content": "12", field: "Add them."}]
    (sample,) = rewards.Plan(None, tokenizer, ["a"], [completion], ["12"], reward="verifier").samples
    assert (sample.steps, sample.answer) == (["Add them."], "12")


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("reward, right", [("opera", 1), ("verifier", 100)])
def test_a_second_stop_id_is_no_part_of_an_answer_that_the_model_does_not_score(tokenizer, loaded, reward, right):
    model = tiny_model(eos_token_id=[2, 3]) if loaded else None
    ids = [*tokenizer.encode("<think>x</think>12", add_special_tokens=False), 3]
    (score,) = rewards.score(model, tokenizer, ["Add."], [ids], ["12"], reward=reward, task_types=["math"])
    assert score.reward == right
