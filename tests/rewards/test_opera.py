import math

import pytest
import torch

from opera_kernels import rewards
from tests.rewards import by_hand
from tests.rewards.by_hand import PROMPT, REFERENCE, TRACES, count_tokens, group, ids, long_trace
from tests.tiny import tiny_model


@pytest.mark.parametrize(
    "options, same",
    [
        ({}, {}),
        ({"tau": 3, "reflection_weight": 0.4, "igrp_weight": 2}, {"tau": 3, "weights": (0.4, 2)}),
        ({"min_gain": 2.0}, {"min_gain": 2.0}),
        ({"bridge": "</think>\n\n"}, {"bridge": "</think>\n\n"}),
        ({"keywords": ["carry", "then"]}, {"keyword": lambda step: step.startswith(("Carry", "Then"))}),
    ],
)
def test_matches_plain_passes(model, tokenizer, options, same):
    completions = [*TRACES, long_trace(12)]
    scores = rewards.score(model, tokenizer, *group(completions), reward=rewards.Opera(**options), max_tokens=150)
    expected = by_hand.opera(model, tokenizer, completions, **same)
    assert any(count for _, count, _, _ in expected)
    for score, (reward, count, igrp, hybrid) in zip(scores, expected, strict=True):
        assert (score.status, score.productive_steps, score.igrp) == ("ok", count, igrp)
        assert score.reward == pytest.approx(reward)
        assert score.hybrid_logprob == pytest.approx(hybrid, abs=1e-4)
    assert [score.steps for score in scores] == [5, 4, 3, 0, 12]


def test_texts_messages_and_sampled_ids_agree(model, tokenizer):
    expected = rewards.score(model, tokenizer, *group(TRACES))
    messages = [[{"role": "assistant", "content": trace}] for trace in TRACES]
    sampled = [torch.tensor([*ids(tokenizer, trace), 2, 0, 0]) for trace in TRACES]
    assert (
        rewards.score(model, tokenizer, [[{"role": "user", "content": PROMPT}]] * 4, messages, [REFERENCE] * 4)
        == expected
    )
    references = [ids(tokenizer, REFERENCE)] * 4
    assert rewards.score(model, tokenizer, [by_hand.prompt_ids(tokenizer)] * 4, sampled, references) == expected


def test_failed_completions_earn_nothing_and_count_in_the_group(model, tokenizer):
    failed = ["<think>Wait, and on it goes", "<think>Wait.</think> \n<|im_end|>\n", ""]
    scores = rewards.score(model, tokenizer, *group([TRACES[0], *failed, TRACES[2], long_trace(400), "x " * 2000]))
    statuses = ["ok", "unclosed", "empty_answer", "unclosed", "ok", "too_long", "too_long"]
    assert [score.status for score in scores] == statuses
    assert [score.reward for score in scores[1:4] + scores[5:]] == [0, 0, 0, None, None]
    assert sorted([scores[0].igrp, scores[4].igrp]) == [3 / 4, 1]
    assert scores.statuses == {"ok": 2, "unclosed": 2, "empty_answer": 1, "too_long": 2}
    assert all(list(score.parts) == list(rewards.Opera().columns) for score in scores)


def test_a_sample_that_just_fits_is_scored(tokenizer):
    length = len(by_hand.contexts(tokenizer, TRACES[0])[2] + ids(tokenizer, REFERENCE))
    for limit, status in [(length, "ok"), (length - 1, "too_long")]:
        model = tiny_model(max_position_embeddings=limit)
        assert rewards.score(model, tokenizer, *group([TRACES[0] + "\n\n"]))[0].status == status


def test_a_short_answer_counts_as_empty(model, tokenizer):
    ratio = len(ids(tokenizer, "12")) / len(ids(tokenizer, REFERENCE))
    for minimum, status in [(ratio, "ok"), (ratio * 1.01, "empty_answer")]:
        reward = rewards.Opera(min_answer_ratio=minimum)
        assert rewards.score(model, tokenizer, *group(["a</think>\n\n12\n"]), reward=reward)[0].status == status


def test_identical_completions_tie_and_one_alone_gets_one(model, tokenizer):
    completions = [TRACES[0], TRACES[2], TRACES[0] + "\n\n<|im_end|>"]
    first, other, twin = rewards.score(model, tokenizer, *group(completions), max_tokens=20)
    assert first == twin
    assert (first.igrp, other.igrp) in [(0, 1), (0.5, 0)]
    assert rewards.score(model, tokenizer, *group(TRACES[:1]))[0].igrp == 1


def test_maths_rows_go_to_the_verifier_and_need_no_model(model, tokenizer):
    completions = ["a</think>\\boxed{12}", "a</think>\\boxed{13}", "\\boxed{12}", long_trace(400, seed=12)]
    passes = count_tokens(model)
    for scorer in (model, None):
        scores = rewards.score(scorer, tokenizer, *group(completions, "12"), task_types=["math"] * 4)
        assert [(score.reward, score.status) for score in scores] == [(1, "ok"), (0, "ok"), (0, "unclosed"), (1, "ok")]
    assert not passes


def test_maths_rows_leave_open_ended_rows_as_they_are(model, tokenizer):
    mixed = rewards.score(model, tokenizer, *group(TRACES), task_types=["math", None, "writing", "math"])
    assert mixed[1:3] == rewards.score(model, tokenizer, *group(TRACES[1:3]))


def test_only_needed_cuts_are_computed_and_the_prompt_once(model, tokenizer):
    completions = ["One.\n\nTwo.\n\nBut three.\n\nFour.</think>a", "Five.\n\nSix.</think>b"]
    passes = count_tokens(model)
    scores = rewards.score(model, tokenizer, *group(completions))
    prompt, reference = len(by_hand.prompt_ids(tokenizer)), len(ids(tokenizer, REFERENCE))
    trunks = sum(len(ids(tokenizer, completion)) for completion in completions)
    assert scores.tokens_computed == sum(passes) == prompt + trunks + 4 * (reference - 1)
    laid_out = [by_hand.contexts(tokenizer, completion) for completion in completions]
    assert scores.tokens_separate == sum(len(c) + reference for _, cut, whole in laid_out for c in [*cut, whole])


@pytest.mark.parametrize("tolerance", [0.3, 0.02, 1e-3])
def test_tolerance_bounds_the_change_and_saves_work(model, tokenizer, tolerance):
    prompts, completions, references = group([long_trace(50), TRACES[3], long_trace(45, 1), long_trace(50), "open"])
    arguments = [*prompts, "Another."], [*completions, TRACES[3]], [*references, "12"]
    exact = rewards.score(model, tokenizer, *arguments)
    passes, reports = count_tokens(model), []
    reward = rewards.Opera(tolerance=tolerance)
    scores = rewards.score(model, tokenizer, *arguments, reward=reward, progress=lambda *report: reports.append(report))
    for score, full in zip(scores, exact, strict=True):
        assert 0 <= full.reward - score.reward < tolerance
        assert score.igrp == full.igrp
    assert scores[0] == scores[3]
    assert scores[0].productive_steps < exact[0].productive_steps
    assert scores.tokens_computed == sum(passes) < exact.tokens_computed
    assert reports == sorted(reports) and reports[-1][0] == reports[-1][1]
    # With every branch at hand, as on a sharded model, the count stops at the same step.
    at_once, _ = rewards.profile(model, tokenizer, *arguments, reward=reward)
    assert [score.reward for score in at_once] == [score.reward for score in scores]


def test_tolerance_computes_a_trunk_once_and_no_step_too_many(model, tokenizer):
    trace = long_trace(50)
    steps, _, whole = by_hand.contexts(tokenizer, trace)
    logps = by_hand.curve(model, tokenizer, trace)
    needed, productive = set(), 0
    for j, step in enumerate(steps):
        if by_hand.has_keyword(step) and 0.7 * (1 - math.tanh(productive / 2)) >= 1e-3:
            needed |= {j, j + 1}
            productive += logps[j + 1] > logps[j]
    scores = rewards.score(model, tokenizer, *group([trace]), reward=rewards.Opera(tolerance=1e-3))
    assert scores[0].productive_steps == productive == 8
    assert scores.tokens_computed == len(whole) - 1 + (len(needed) + 1) * len(ids(tokenizer, REFERENCE))


def test_other_tags(model, tokenizer):
    reward = rewards.Opera(open_tag="[T]", close_tag="[/T]")
    own, default = rewards.score(model, tokenizer, *group(["[T]a\n\nBut b[/T]c", TRACES[0]]), reward=reward)
    assert (own.status, own.steps, default.status) == ("ok", 2, "unclosed")


def test_profile_gives_every_cut(model, tokenizer):
    completions = [*TRACES, "<think>a\n\nBut unclosed", long_trace(400)]
    scores, profiles = rewards.profile(model, tokenizer, *group(completions))
    plain = rewards.score(model, tokenizer, *group(completions))
    assert [score.reward for score in scores] == [score.reward for score in plain]
    for completion, profile in zip(completions[:-1], profiles, strict=False):
        steps, _, _ = by_hand.contexts(tokenizer, completion)
        assert profile.logprobs == pytest.approx(by_hand.curve(model, tokenizer, completion), abs=1e-4)
        assert [(step.text, step.keyword) for step in profile.steps] == [(s, by_hand.has_keyword(s)) for s in steps]
    for score, profile in zip(scores[:4], profiles, strict=False):
        assert sum(step.productive for step in profile.steps) == score.productive_steps
    assert profiles[1].answer == "答案是十二。"
    assert (profiles[-1].logprobs, len(profiles[-1].steps), profiles[-1].steps[1].gain) == ([], 400, None)


@pytest.mark.parametrize("reward", ["jepo", "verifier"])
def test_profile_serves_any_reward(model, tokenizer, reward):
    scores, profiles = rewards.profile(model, tokenizer, *group(TRACES), reward=reward)
    plain = rewards.score(model, tokenizer, *group(TRACES), reward=reward)
    assert [score.signal for score in scores] == pytest.approx([score.signal for score in plain], abs=1e-4)
    assert profiles[0].logprobs == pytest.approx(by_hand.curve(model, tokenizer, TRACES[0]), abs=1e-4)
