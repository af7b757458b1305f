"""Two gloo processes against one. This file is also the script that each of the two runs."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.trainer.support import ROWS, gradients, make_config, perturb, read_rows, replay, without_times, write_rows
from trainer.cli import execute
from trainer.config import RlConfig, SynthConfig
from trainer.rl import RlTrainer

pytestmark = pytest.mark.filterwarnings("ignore:skipping 1 of 3 rows")

# Groups differ in lengths and statuses. The second row is too long to score, so its process has no rewards at all.
TEXTS = [
    ["<think>Wait, 12.\n\nBut no.</think>It is 12.<|im_end|>", "<think>Hmm", "<think></think><|im_end|>", "</think>1"],
    ["<think>However, a story.</think>" + "football " * 9, "<think>no</think>", "<|im_end|>", "<think>Wait</think>A"],
]
DATA = [ROWS[0], {"prompt": "Why?", "reference": "? " * 1024}, ROWS[1]]
OPERA, JEPO = {"reward": "opera"}, {"reward": "jepo", "algorithm": "rloo"}
CASES = {
    "ddp": OPERA,
    "ddp_one_group": OPERA | {"prompts_per_step": 1},
    "ddp_logprob": {"reward": "logprob", "algorithm": "rloo", "temperature": 0.7},
    "fsdp": OPERA | {"fsdp": True, "gradient_checkpointing": True},
    "fsdp_one_group": JEPO | {"fsdp": True, "prompts_per_step": 1},
    "fsdp_lora": JEPO | {"fsdp": True, "lora_rank": 2},
}
BF16 = {"reward": "logprob", "algorithm": "rloo", "kl": 0, "fsdp": True, "gradient_checkpointing": True}


def one_step(model_dir, folder, settings):
    base = {"prompts_per_step": 3, "group_size": 4, "kl": 0.1, "max_new_tokens": 99, "micro_batch_tokens": 64}
    trainer = RlTrainer(make_config(model_dir, folder, rows=DATA, **base | settings))
    perturb(trainer)

    def drafts(slot, example):
        texts = TEXTS[min(slot, 1)]
        if not trainer.task.reward.needs_answer:
            texts = ["".join(text.partition("</think>")[:2]) for text in texts]
        return [replay(trainer, example, trainer.task.ids(text), -40.0) for text in texts]

    trainer.batch = lambda step: trainer.read()[: trainer.config.prompts_per_step]  # Also the row that it would skip.
    trainer.sample = lambda step, slots: [drafts(*slot) for slot in slots]
    metrics, found = gradients(trainer)
    return without_times([metrics])[0], found


def whole_runs(model_dir, inputs, outputs, **settings):
    """An RL run that is stopped and resumed, and a synthesis."""
    held_out = write_rows(inputs / "held.jsonl", ROWS[3:])
    config = make_config(
        model_dir, inputs, RlConfig, eval_data=held_out, eval_samples=2, learning_rate=1e-4, **settings
    )
    execute(replace(config, out=str(outputs / "rl"), steps=1))
    execute(replace(config, out=str(outputs / "rl"), steps=2), resume=True)
    execute(make_config(model_dir, inputs, SynthConfig, out=str(outputs / "synth"), max_new_tokens=32))


@pytest.fixture(scope="module")
def launched(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launched")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.trainer.test_distributed", str(model_dir), str(folder)]
    environments = [
        os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "CUDA_VISIBLE_DEVICES": ""} for rank in "01"
    ]
    processes = [subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2]) for env in environments]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_one_processes_metrics_and_gradient(launched, model_dir, tmp_path, case):
    expected_metrics, expected = one_step(model_dir, tmp_path, CASES[case])
    assert any(gradient.any() for gradient in expected.values())
    assert sum(count > 0 for name, count in expected_metrics.items() if name.startswith("status/")) > 1
    for rank in "01":
        metrics, found = torch.load(launched / rank / f"{case}.pt")
        assert metrics == pytest.approx(expected_metrics, rel=1e-4, abs=1e-5)
        torch.testing.assert_close(found, expected, check_device=False)


def test_sharded_bf16_compute_gives_float32_gradients_near_the_exact_ones(launched, model_dir, tmp_path):
    gradients = torch.load(launched / "0" / "bf16.pt")[1], one_step(model_dir, tmp_path, BF16)[1]
    found, exact = (torch.cat([gradient.flatten().cpu() for gradient in own.values()]) for own in gradients)
    assert found.dtype == torch.float32
    assert 0 < (found - exact).norm() < 0.1 * exact.norm()  # bf16 keeps 8 bits, and advantages are differences.


@pytest.mark.skipif(torch.cuda.is_available(), reason="the two processes sample on the CPU")
def test_a_sharded_run_samples_resumes_and_saves_as_one_process_does(launched, model_dir, tmp_path):
    whole_runs(model_dir, tmp_path, tmp_path)
    for log in ("rl/metrics.jsonl", "rl/eval.jsonl"):
        lines, expected = (without_times(read_rows(folder / log)) for folder in (launched, tmp_path))
        assert lines and lines == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in expected]
    traces = [read_rows(folder / "synth" / "traces.jsonl") for folder in (launched, tmp_path)]
    assert traces[0] and traces[0] == traces[1]
    weights = [load_file(folder / "rl" / "final" / "model.safetensors") for folder in (launched, tmp_path)]
    torch.testing.assert_close(*weights)


if __name__ == "__main__":
    model_dir, folder = map(Path, sys.argv[1:])
    own = folder / os.environ["RANK"]
    for case, settings in (CASES | {"bf16": BF16 | {"dtype": "bfloat16"}}).items():
        torch.save(one_step(model_dir, own, settings), own / f"{case}.pt")
    os.chdir(own)  # Each process writes its own copy of the data, under the same name.
    whole_runs(model_dir, Path(), folder, fsdp=True)
    torch.distributed.destroy_process_group()
