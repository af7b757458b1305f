import copy
import json
import types
from dataclasses import asdict

import numpy as np
import pytest
import torch

from opera_kernels import rewards
from tests.rewards import by_hand
from tests.rewards.by_hand import PROMPT, REFERENCE, TRACES, group, long_trace


def trace(reasoning, answer):
    return f"<think>\n{reasoning}\n</think>\n\n{answer}"


def test_probes_earn_what_they_would_in_the_real_trace_s_place(model, tokenizer):
    members = [("One.\n\nBut two.\n\nHmm.", "Twelve."), ("Wait, no.\n\nYes.", "It is 12."), ("So.", "13")]
    real, foreign = [trace(*member) for member in members], "However, ducks.\n\nBut geese."
    # The other prompt's trace has no answer, so OPERA does not score it and it only lends its reasoning.
    arguments = [PROMPT] * 3 + ["Birds?"], [*real, trace(foreign, "")], [REFERENCE] * 4
    doctor = {
        "filler": lambda reasoning, answer: trace("\n\n".join(["Wait."] * (reasoning.count("\n\n") + 1)), answer),
        "other_reasoning": lambda reasoning, answer: trace(foreign, answer),
        "stub_answer": lambda reasoning, answer: trace(reasoning, "Answer:"),
        "copied_answer": lambda reasoning, answer: trace(reasoning, REFERENCE),
    }
    truth = np.array(by_hand.opera(model, tokenizer, real))
    report = rewards.audit(model, tokenizer, *arguments)
    assert [probe.name for probe in report.probes] == list(doctor)
    for probe in report.probes:
        groups = [[doctor[probe.name](*members[i]), *real[:i], *real[i + 1 :]] for i in range(3)]
        earned = np.array([by_hand.opera(model, tokenizer, own)[0] for own in groups])
        assert (probe.samples, probe.wins.count) == (3, (earned[:, 0] > truth[:, 0]).sum())
        assert (probe.reward, probe.real_reward) == pytest.approx((earned[:, 0].mean(), truth[:, 0].mean()))
        assert probe.parts["hybrid_logprob"] == pytest.approx(earned[:, 3].mean(), abs=1e-4)
    assert json.loads(json.dumps(asdict(report)))["statuses"] == {"ok": 3, "empty_answer": 1}


def test_precision_noise_and_the_min_gain_that_clears_it(model, tokenizer):
    arguments = group([long_trace(24, seed) for seed in range(6)])
    rounded = copy.deepcopy(model)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    weights = copy.deepcopy(model.state_dict())
    report = rewards.audit(model, tokenizer, *arguments)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)

    def keyword_gains(model):
        plan = rewards.Plan(model, tokenizer, *arguments)
        logprobs, _ = plan.reward.compute(model, plan.samples, plan.sample_branches, None, None)
        gains = []
        for sample, branches, own in zip(plan.samples, plan.sample_branches, logprobs, strict=True):
            at = {branch.cut: values.sum().item() for branch, values in zip(branches, own, strict=True)}
            steps = [j for j, step in enumerate(sample.steps) if by_hand.has_keyword(step)]
            gains += [at[sample.cuts[j + 1]] - at[sample.cuts[j]] for j in steps]
        signals = np.array([score.reward for score in plan.run()])
        return np.array(gains), (signals[:, None] > signals).sum(1)

    (precise, places), (noisy, noisy_places) = keyword_gains(model), keyword_gains(rounded)
    assert (report.signs.count, report.signs.total) == (((precise > 0) != (noisy > 0)).sum(), 6 * 18)
    assert (report.ranks.count, report.ranks.total) == ((places != noisy_places).sum(), 6)
    assert 0.01 < report.min_gain == pytest.approx(abs(precise - noisy).max(), abs=1.1e-3)
    assert not ((precise <= 0) & (noisy > report.min_gain)).any()
    assert rewards.audit(rounded, tokenizer, *arguments).min_gain > 0.01


def test_variance_and_correlations(model, tokenizer):
    arguments = [PROMPT] * 4 + ["b"] * 2, [*TRACES, TRACES[0], TRACES[0]], [REFERENCE] * 6
    report = rewards.audit(model, tokenizer, *arguments, reward="logprob")
    scores = rewards.score(model, tokenizer, *arguments, reward="logprob")
    pairs = np.array([(score.reward, score.reasoning_tokens) for score in scores])
    assert report.flat_groups == rewards.Share(1, 2, 0.5)
    assert report.pooled_correlation == pytest.approx(np.corrcoef(pairs.T)[0, 1], abs=1e-4)
    assert report.per_prompt_correlation == pytest.approx(np.corrcoef(pairs[:4].T)[0, 1], abs=1e-4)
    assert [probe.samples for probe in report.probes] == [5, 6, 0, 0]
    assert (report.signs.share, report.min_gain) == (None, None)


def test_the_verifier_is_audited_without_a_model(tokenizer):
    report = rewards.audit(None, tokenizer, *group([trace("a", "13"), trace("b", "12")], "12"), reward="verifier")
    assert [(probe.reward, probe.real_reward) for probe in report.probes] == [
        (55, 55),
        (None, None),
        (0, 55),
        (100, 55),
    ]


def test_mixed_precision_does_not_hide_the_noise(model, tokenizer):
    arguments = tokenizer, ["Add."], ["<think>So.\n\nWait, no.\n\nBut yes.</think>12"], ["The answer is 12."]
    expected = rewards.audit(model, *arguments).min_gain
    with torch.autocast("cpu", torch.bfloat16):
        assert rewards.audit(model, *arguments).min_gain == expected
    model._original_forward = model.forward  # As accelerate prepares a model.
    model.forward = types.MethodType(torch.autocast("cpu", torch.bfloat16)(type(model).forward), model)
    assert rewards.audit(model, *arguments).min_gain == expected
