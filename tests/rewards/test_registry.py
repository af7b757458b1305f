import math
import re
import sys
import types
from dataclasses import asdict
from pathlib import Path

import pytest

from opera_kernels import rewards
from tests.rewards import by_hand
from tests.rewards.by_hand import REFERENCE, TRACES, group, ids, long_trace

MANUAL = Path(__file__).parents[2] / "docs" / "rewards.md"


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("operetta", {}, "unknown reward 'operetta': choose from opera, logprob, .*verifier"),
        ("no_such_module:Mine", {}, "cannot load the reward"),
        ("math:pi", {}, "expected a subclass of Reward"),
        ("logprob", {"tau": 2}, "unknown option 'tau' for the logprob reward: choose from format, open_tag"),
        ("opera", {"tau": 0}, "tau: expected a number above 0, got 0"),
        ("opera", {"tau": "2"}, "tau: expected a number above 0, got '2'"),
        ("opera", {"min_gain": float("nan")}, "min_gain: expected a finite number"),
        ("opera", {"igrp_weight": -1}, "igrp_weight: expected a number of at least 0"),
        ("opera", {"tolerance": 2}, "tolerance: expected a number from 0 to 1"),
        ("opera", {"keywords": "wait"}, "keywords: expected a list"),
        ("opera", {"keywords": ["wait", ""]}, "keywords: expected a list"),
        ("jepo", {"format": "xml"}, "format: expected one of think, answer, got 'xml'"),
        ("jepo", {"close_tag": " "}, "close_tag: expected a string that is not blank"),
        ("jepo", {"close_tag": "<think>"}, "close_tag that open_tag"),
        ("verifier", {"exact": "yes"}, "exact: expected true or false"),
        ("verifier", {"timeout": 1e30}, "timeout: expected"),
        ("logprob", {"min_length": 100}, "min_length and length_penalty together"),
        ("logprob", {"length_penalty": 0.1}, "min_length and length_penalty together"),
        ("logprob", {"min_length": 1.5, "length_penalty": 0.1}, "min_length: expected a whole number"),
    ],
)
def test_bad_choices_are_refused_with_the_valid_ones(name, options, message):
    with pytest.raises(ValueError, match=message):
        rewards.get(name, **options)


def test_likelihood_refuses_other_rewards(model, tokenizer):
    with pytest.raises(ValueError, match=r"likelihood reward \(logprob, .*jepo\), got opera"):
        rewards.likelihood(model, tokenizer, *group(TRACES), reward="opera")


def test_options_round_trip():
    reward = rewards.get("opera", tau=3, keywords=["so"])
    assert {reward} == {rewards.Opera(tau=3, keywords=("so",)), rewards.get("opera", **asdict(reward))}
    assert rewards.get(reward, min_gain=1) == rewards.Opera(tau=3, keywords=("so",), min_gain=1)


def test_the_manual_lists_every_reward_and_option():
    manual = MANUAL.read_text(encoding="utf-8")
    names = {name for reward in rewards.REWARDS for name in (reward, *asdict(rewards.get(reward)))}
    assert {name for name in names if f"`{name}`" not in manual} == set()


def test_the_manual_s_code_runs_and_its_own_reward_is_right(model, tokenizer, monkeypatch):
    module = types.ModuleType("my_rewards")
    monkeypatch.setitem(sys.modules, "my_rewards", module)
    vars(module).update(model=model, tokenizer=tokenizer)
    for block in re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, vars(module))
    reward = rewards.get("my_rewards:Gain", scale=2.0)
    *scores, too_long = rewards.score(model, tokenizer, *group([*TRACES, long_trace(400)]), reward=reward)
    for score, trace in zip(scores, TRACES, strict=True):
        curve = by_hand.curve(model, tokenizer, trace, bridge="</think>\n\n")
        gain = (curve[-1] - curve[0]) / len(ids(tokenizer, REFERENCE))
        assert (score.gain, score.reward) == pytest.approx((gain, math.tanh(gain / 2)), abs=1e-4)
    assert (too_long.status, too_long.parts) == ("too_long", {"gain": None})
