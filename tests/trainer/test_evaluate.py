import math

import numpy as np
import pytest

from opera_cli.terminal import UserError
from tests.tiny import plain_logprobs
from tests.trainer.support import ROWS, make_config, read_rows, write_rows
from tests.trainer.test_synth import NEXT, chain_model
from trainer.config import EvalConfig
from trainer.evaluate import evaluate_model

REASONING = [
    ["First.", "First, add the numbers.\n\nWait.", "Hmm, let me think."],
    ["", "However, no.", "That is wrong. But"],
]


def run(model_dir, tmp_path, rows, **settings):
    evaluate_model(make_config(model_dir, tmp_path, EvalConfig, rows, **settings))
    (metrics,) = read_rows(tmp_path / "run" / "eval.jsonl")
    return metrics, read_rows(tmp_path / "run" / "samples.jsonl")


def test_metrics_after_replaced_traces_equal_plain_passes(model, tokenizer, model_dir, tmp_path):
    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    traces, sums, lengths, sizes = [], [], [], []
    for row, own in zip(ROWS[:2], REASONING, strict=True):
        prompt = ids(f"<s><|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        target = ids(row["reference"]) + ids("<|im_end|>")
        heads = [ids(f"<think>\n{text}\n") for text in own]
        sums.append([plain_logprobs(model, prompt + h + ids("</think>\n\n"), target).sum().item() for h in heads])
        lengths.append([len(head) + len(ids("</think>")) for head in heads])
        sizes.append([len(target)] * len(own))
        traces += [row | {"completion": f"<think>\n{text}\n</think>\n\nIts answer is not read."} for text in own]
    sums, lengths, sizes = map(np.array, (sums, lengths, sizes))
    metrics, _ = run(model_dir, tmp_path, traces, traces=write_rows(tmp_path / "traces.jsonl", traces))
    expected = {
        "prompts": 2,
        "expected_exact_match": np.exp(sums).mean(),
        "logprob_per_token": sums.sum() / sizes.sum(),
        "logprob_per_answer": (sums / sizes).mean(),
        "perplexity": math.exp(-(sums / sizes).mean()),
        "logprob_mc1": sums.mean(),
        "logprob_mc3": np.log(np.exp(sums).mean(1)).mean(),
        "reasoning_tokens": lengths.mean(),
        "length_correlation_pooled": np.corrcoef(lengths.ravel(), sums.ravel())[0, 1],
        "length_correlation_per_prompt": np.mean(
            [np.corrcoef(*pair)[0, 1] for pair in zip(lengths, sums, strict=True)]
        ),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=0)
    assert metrics["greedy_success"] is None


def test_success_checks_a_greedy_and_a_sampled_answer_on_maths_rows(tmp_path):
    answers = {"\n\n": {" yes": 0.6, " no": 0.4}, " yes": {"<end>": 1}, " no": {"<end>": 1}, "ton": {"</think>": 1}}
    chain_model(tmp_path / "model", NEXT | answers)
    rows = [{"prompt": "?", "reference": " yes", "task_type": "math"}, {"prompt": "??", "reference": " yes"}]
    settings = {"prefill": True, "reward": "opera", "reward_options": {"exact": True}}
    metrics, samples = run(tmp_path / "model", tmp_path, rows, **settings)
    right = [row["completion"] == "<think>\nThe button</think>\n\n yes" for row in samples if row["prompt"] == "?"]
    assert len(right) == 32 and 0 < sum(right) < 32
    assert (metrics["greedy_success"], metrics["sampled_success"]) == (1, sum(right) / 32)
    assert [row["reward"] for row in samples[:32]] == right
    assert metrics["expected_exact_match"] == pytest.approx(0.6)
    assert metrics["logprob_mc32"] == pytest.approx(math.log(0.6))
    assert metrics["reasoning_tokens"] == 6


def test_a_trace_too_long_for_the_model_is_counted_and_not_scored(model_dir, tmp_path):
    traces = [ROWS[2] | {"completion": "<think>" + "? " * 1024 + "</think>"}]
    metrics, _ = run(model_dir, tmp_path, traces, traces=write_rows(tmp_path / "traces.jsonl", traces))
    assert (metrics["status/too_long"], metrics["reward"], metrics["greedy_success"]) == (1, None, None)


def test_a_prompt_without_a_replacement_trace_is_refused(model_dir, tmp_path):
    traces = write_rows(tmp_path / "traces.jsonl", [ROWS[0] | {"completion": "<think></think>"}])
    with pytest.raises(UserError, match=r"data.jsonl, row 2: .*traces.jsonl has no completion for this prompt"):
        run(model_dir, tmp_path, ROWS, traces=traces)
