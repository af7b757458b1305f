import math
from decimal import Decimal

import pytest
import torch

from opera_kernels import rewards
from opera_kernels.scoring import Branch, score_branches
from tests.rewards import by_hand
from tests.rewards.by_hand import REFERENCE, TRACES, count_tokens, group, ids, long_trace, target_logprobs
from tests.tiny import plain_logprobs

FORMULAS = {
    "logprob": lambda logps: logps.sum(),
    "avg_logprob": lambda logps: logps.sum() / len(logps),
    "probability": lambda logps: logps.exp().prod(),
    "avg_prob": lambda logps: logps.exp().sum() / len(logps),
    "geo_prob": lambda logps: logps.exp().prod() ** (1 / len(logps)),
}
COMPLETIONS = [*TRACES, "<think>Never closed, but"]


def expected_rewards(name, model, tokenizer, **layout):
    logps = [target_logprobs(model, tokenizer, completion, **layout) for completion in COMPLETIONS]
    if name == "jepo":
        return torch.stack([own.exp().prod() for own in logps]).mean().log().expand(len(logps))
    return torch.stack([FORMULAS[name](own) for own in logps])


def log_mean_exp(values):
    return float((sum(Decimal(value).exp() for value in values) / len(values)).ln())


@pytest.mark.parametrize("name", [*FORMULAS, "jepo"])
@pytest.mark.parametrize(
    "form, layout", [("think", {}), ("answer", {"bridge": "</think><answer>", "terminator": "</answer>"})]
)
def test_values_and_gradients_match_plain_passes(model, tokenizer, name, form, layout):
    reward = rewards.get(name, format=form)
    expected = expected_rewards(name, model, tokenizer, **layout)
    scores = rewards.score(model, tokenizer, *group(COMPLETIONS), reward=reward)
    assert [score.reward for score in scores] == pytest.approx(expected.tolist(), rel=1e-4, abs=0)
    assert [score.status for score in scores] == ["ok"] * 4 + ["unclosed"]

    values = rewards.likelihood(model, tokenizer, *group(COMPLETIONS), reward=reward)
    assert values.dtype == (torch.float64 if name == "probability" else torch.float32)
    torch.testing.assert_close(values.double(), expected, rtol=1e-4, atol=0)
    weights = torch.tensor([1.0, -2.0, 0.0, 0.5, 3.0]) / expected.detach().abs()  # Probabilities are tiny.
    got, wanted = (torch.autograd.grad(own.double() @ weights, model.parameters()) for own in (values, expected))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4 * max(grad.abs().max() for grad in wanted).item())


def test_the_answer_and_stop_tokens_play_no_part(model, tokenizer):
    completions = ["a</think>", "a</think>\n\nAnything.", "a", [*ids(tokenizer, "a"), 2]]
    scores = rewards.score(model, tokenizer, *group(completions), reward="logprob")
    assert [score.status for score in scores] == ["ok", "ok", "unclosed", "unclosed"]
    assert len({score.reward for score in scores}) == 1
    assert scores[0].target_tokens == len(ids(tokenizer, REFERENCE)) + 1


@pytest.mark.parametrize("name", ["logprob", "jepo"])
def test_too_long_has_no_reward_and_no_gradient(model, tokenizer, name):
    completions = [TRACES[0], long_trace(400), TRACES[1]]
    scores = rewards.score(model, tokenizer, *group(completions), reward=name)
    assert (scores[1].reward, scores[1].advantage, scores[1].status) == (None, None, "too_long")
    assert scores[::2] == rewards.score(model, tokenizer, *group(completions[::2]), reward=name)
    values = rewards.likelihood(model, tokenizer, *group(completions), reward=name)
    assert values.isnan().tolist() == [False, True, False]
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(values.nansum(), model.parameters()))
    assert rewards.likelihood(model, tokenizer, *group(completions[1:2]), reward=name).isnan().all()


def test_jepo_at_32_with_a_long_reference(model, tokenizer):
    arguments = group([long_trace(2, seed) for seed in range(32)], "7 9 " * 40)
    scores = rewards.score(model, tokenizer, *arguments, reward="jepo")
    logps = [score.logprob for score in scores]
    assert max(logps) < -800  # exp underflows in float64.
    for index, score in enumerate(scores):
        assert score.reward == pytest.approx(log_mean_exp(logps), abs=1e-9)
        others = logps[:index] + logps[index + 1 :]
        assert score.advantage == pytest.approx(log_mean_exp(logps) - log_mean_exp(others), abs=1e-9)


def test_jepo_advantages_at_the_edges():
    def advantages(*logps):
        return [score.advantage for score in rewards.Jepo().compare([rewards.Score(value) for value in logps])]

    assert advantages(-5.0) == [0]
    assert advantages(*[-0.3] * 7) == [0] * 7
    assert advantages(-1.0, -2000.0) == pytest.approx([1999 - math.log(2), -math.log(2)])


def test_probability_of_a_long_reference_is_finite_and_draws_one_warning(model, tokenizer):
    arguments = ["a", "a", "b", "b"], TRACES, ["7 9 " * 40] * 4
    with pytest.warns(UserWarning, match="probability reward gives no advantage.*try logprob") as caught:
        scores = rewards.score(model, tokenizer, *arguments, reward="probability")
    assert len(caught) == 1
    assert [score.reward for score in scores] == [0] * 4
    values = rewards.likelihood(model, tokenizer, *arguments, reward="probability")
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(values.sum(), model.parameters()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["opera", "logprob", "jepo"])
def test_a_live_reward_draws_no_warning(model, tokenizer, name):
    scores = rewards.score(model, tokenizer, ["a", "b", "a", "b"], TRACES, [REFERENCE] * 4, reward=name)
    assert scores.flat_groups() == [False, False]


@pytest.mark.parametrize("name", rewards.REWARDS)
def test_minimum_length_penalty(model, tokenizer, name):
    lengths = [len(ids(tokenizer, trace[: trace.index("</think>") + 8])) for trace in TRACES]
    penalties = [0.01 * min(length - 30, 0) for length in lengths]
    assert min(penalties) < 0 == max(penalties)
    reward = rewards.get(name, min_length=30, length_penalty=0.01)
    plain, scores = (rewards.score(model, tokenizer, *group(TRACES), reward=own) for own in (name, reward))
    assert [score.reasoning_tokens for score in scores] == lengths
    for before, after, penalty in zip(plain, scores, penalties, strict=True):
        assert (after.reward, after.penalty) == pytest.approx((before.reward + penalty, penalty))
        if name == "jepo":
            assert after.advantage == pytest.approx(before.advantage + penalty - (sum(penalties) - penalty) / 3)
    if reward.differentiable:
        values = rewards.likelihood(model, tokenizer, *group(TRACES), reward=reward)
        assert values.tolist() == pytest.approx([score.reward for score in scores], abs=1e-4)


@pytest.mark.parametrize("name", [*FORMULAS, "jepo"])
def test_the_prompt_is_computed_once(model, tokenizer, name):
    passes = count_tokens(model)
    scores = rewards.score(model, tokenizer, *group(["a</think>", "b</think>", "c</think>"]), reward=name)
    prompt, tail = len(by_hand.prompt_ids(tokenizer)), len(ids(tokenizer, "</think>\n\n") + ids(tokenizer, REFERENCE))
    assert scores.tokens_computed == sum(passes) == prompt + 3 * (1 + tail)
    assert scores.tokens_separate == 3 * (prompt + 1 + tail + 1)


def test_the_policy_s_own_tokens_share_the_tree(model, tokenizer):
    plan = rewards.Plan(model, tokenizer, *group(TRACES), reward="logprob")
    policy = [Branch(sample.ids, sample.prompt_length, sample.ids[sample.prompt_length :]) for sample in plan.samples]
    scored = score_branches(model, plan.branches + policy)
    expected = [target_logprobs(model, tokenizer, trace) for trace in TRACES]
    torch.testing.assert_close(
        [own for (own,) in plan.logprobs(scored)], expected, check_dtype=False, rtol=0, atol=1e-4
    )
    assert plan.values(scored).tolist() == pytest.approx([score.reward for score in plan.scores(scored)])
    own = plain_logprobs(model, by_hand.prompt_ids(tokenizer), ids(tokenizer, TRACES[-1]))
    torch.testing.assert_close(scored.reduce("none")[-1], own, rtol=0, atol=1e-4)
