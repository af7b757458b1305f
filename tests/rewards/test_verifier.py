import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from opera_kernels import rewards
from opera_kernels.rewards import answers
from tests.rewards.by_hand import group

RUNAWAY = r"\boxed{9^{9^{9^{9}}} + 1}"


@pytest.mark.parametrize(
    "answer, reference, verdict",
    [
        (r"So \boxed{\frac{1}{2}}.", r"\frac{1}{2}", "correct"),
        (r"\boxed{0.5}", r"$\frac12$", "correct"),
        (r"\boxed{0.5}", r"It is \boxed{\frac12}.", "correct"),
        (r"\boxed{\sqrt{x^{2}}}", r"\sqrt{x^2}", "correct"),
        (r"\boxed{\sqrt{x^{2}}}", "2", "wrong"),
        (r"\boxed{3}? No: \boxed{4}", "4", "correct"),
        (r"\boxed{3}? No: \boxed{4}", "3", "wrong"),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}", "correct"),
        (r"\boxed{\text{Evelyn}}", "Evelyn", "correct"),
        ("She pays $1,200 for 3 of them, so the answer is 1,200.", "1200", "correct"),
        ("It is 12", "12", "correct"),
        ("**12**", "12", "correct"),
        ("12.", "12", "correct"),
        ("答案是 12。", "12", "correct"),
        ("The answer is 123.", "12", "wrong"),
        (r"\sqrt{8}", r"2\sqrt2", "correct"),
        (r"\sqrt{2}", "2", "wrong"),
        ("x + 1", "1", "wrong"),
        ("Paris, France", "Paris, France", "correct"),
        (r"\boxed{paris}", "Paris", "correct"),
        (r"\boxed{listen}", "silent", "wrong"),
        (r"\boxed{yx}", "xy", "correct"),
        (r"\boxed{ACB}", "ABC", "wrong"),
        (r"The answer is 2\sqrt{3}.", "2", "wrong"),
        (r"The answer is 2\sqrt{3} metres.", r"\sqrt{12}", "correct"),
        (r"答案是2\pi。", r"2\pi", "correct"),
        ("So we get 3x + 1", "3", "wrong"),
        ("So we get 3x + 1", "1 + 3x", "correct"),
        ("Hence x = 5.", "5", "correct"),
        ("The answer is 5, a prime.", "5", "correct"),
        ("The answer is 18, on the 2nd day.", "18", "correct"),
        (r"\boxed{18}", "The answer is 18.", "correct"),
        (r"\boxed{18}", "The answer is $18$.", "correct"),
        (r"\boxed{2}", r"The answer is 2\sqrt{3}.", "wrong"),
        (r"\boxed{1.1\times10^{-19}}", r"6.6\times10^{-34}", "wrong"),
        (r"\boxed{66\times10^{-35}}", r"6.6\times10^{-34}", "correct"),
        (r"\boxed{0.0000001}", "0.0000002", "wrong"),
        (r"\boxed{0.0000001}", "0", "wrong"),
        (r"\boxed{0.00001}", "1e-05", "correct"),
        (r"\boxed{10^{16}}", "1e+16", "correct"),
        (r"\boxed{12", "12", "unparsable"),
        (r"\boxed{12} or \boxed{\frac{1}{2}", "12", "unparsable"),
        (r"\boxed{ }", "12", "unparsable"),
        ("I cannot tell.", "12", "unparsable"),
        ("...", "12", "unparsable"),
    ],
)
def test_verdicts(answer, reference, verdict):
    assert rewards.verify(answer, reference) == verdict


def test_exact_compares_strings():
    given = [r"\boxed{ 0.5 }", r"\boxed{\frac12}", "The answer is 0.5", "The answer is 1/2", "No idea"]
    verdicts = ["correct", "wrong", "correct", "wrong", "unparsable"]
    assert [rewards.verify(answer, "0.5", exact=True) for answer in given] == verdicts


def test_the_last_box_is_whole():
    assert answers.last_box(r"\boxed{1} \boxed{\sqrt{x^{2}} \} }}") == r"\sqrt{x^{2}} \}"


def test_rewards_and_statuses(tokenizer):
    completions = [r"a</think>\boxed{12}<|im_end|>", "12</think>13", "12</think>No idea.", r"\boxed{12}", "12</think> "]
    scores = rewards.score(None, tokenizer, *group(completions, "12"), reward="verifier")
    assert [score.reward for score in scores] == [100, 10, 0, 0, 0]
    assert [score.status for score in scores] == ["ok", "ok", "ok", "unclosed", "empty_answer"]
    assert rewards.part_means(scores) == {"correct": 0.2, "well_formed": 0.4}


def test_the_answer_format(tokenizer):
    tails = ["<answer>12.0</answer> 13", "<answer>No idea</answer>", "12", "<answer>12", r"<answer>\boxed{12</answer>"]
    arguments = group([f"<think>a</think>{tail}" for tail in tails], "12")
    scores = rewards.score(object(), tokenizer, *arguments, reward=rewards.Verifier(format="answer"))
    assert [score.reward for score in scores] == [100, 10, 0, 0, 0]


def test_threads_get_their_own_verdicts_and_a_runaway_leaves_nothing_spinning(tokenizer):
    def score(answer):
        reward = rewards.Verifier(timeout=1)
        (result,) = rewards.score(None, tokenizer, *group([f"a</think>{answer}"], "7"), reward=reward)
        return result.reward, result.status

    before = set(psutil.Process().children())
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(score, [RUNAWAY, "14/2", "15/2", "21/3"]))
    assert results == [(10, "timeout"), (100, "ok"), (10, "ok"), (100, "ok")]
    assert {child.pid for child in set(psutil.Process().children()) - before} <= {w.pid for w in answers._idle}


def test_a_worker_that_died_while_idle_is_replaced():
    assert rewards.verify("2 + 2", "4") == "correct"
    for worker in answers._idle:
        worker.kill()
        worker.wait()
    assert rewards.verify("2 + 3", "5") == "correct"


def test_the_worker_imports_neither_torch_nor_a_script_without_a_main_guard(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    script = tmp_path / "script.py"
    script.write_text(f"import runpy\nprint(runpy.run_path({answers.__file__!r})['verify']('1/2', '0.5'))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=300)
    assert (result.stdout, result.stderr, result.returncode) == ("correct\n", "", 0)
