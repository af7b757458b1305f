"""Small runs, and a reward that tells a random model's completions apart."""

import json
from typing import ClassVar

from opera_kernels import rewards
from trainer.config import RlConfig
from trainer.settings import validate
from trainer.task import Completion

ROWS = [
    {"prompt": "Add the numbers.", "reference": "The answer is 12."},
    {"prompt": "A short story about football, for the user.", "reference": "football"},
    {"prompt": "What is 5 + 7?", "reference": "12", "task_type": "math"},
    {"prompt": "等等?", "reference": "答案是十二。"},
    {"prompt": "Think.", "reference": "That is wrong."},
]
CHECKSUM = "tests.trainer.support:Checksum"


def checksum(ids):
    return float(sum(ids) % 7)


class Checksum(rewards.Reward):
    parts: ClassVar = {}

    def needs_model(self, task_type=None):
        return False

    def branches(self, sample):
        return []

    def measure(self, sample, logprobs):
        return rewards.Score(checksum(sample.ids[sample.prompt_length :].tolist()))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def make_config(model_dir, folder, kind=RlConfig, rows=ROWS, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    base = {"model": str(model_dir), "data": write_rows(folder / "data.jsonl", rows), "out": str(folder / "run")}
    base |= {"max_new_tokens": 12, "dtype": "float32"}
    if issubclass(kind, RlConfig):
        base |= {"group_size": 3, "reward": CHECKSUM, "algorithm": "grpo"}
    if hasattr(kind, "steps"):
        base |= {"steps": 2, "prompts_per_step": 2, "learning_rate": 1e-2}
    return validate(kind, base | settings)


def replay(trainer, example, ids, logprob=0.0):
    """The draft that the sampler would have left, had it drawn `ids`."""
    draft = Completion(trainer.task, example.prompt, [0], answer=trainer.task.reward.needs_answer)
    for token in ids:
        assert not draft.done
        draft.accept(token, 0.0, 0.0)
    draft.logprob = logprob
    return draft


def gradients(trainer, step=1):
    """The step's metrics and the gradient that reaches the optimizer, which then does nothing."""
    from trainer.checkpoint import whole

    found = {}
    trainer.optimizer.step = lambda: found.update(
        {name: whole(parameter.grad).clone() for name, parameter in trainer.policy.parameters.items()}
    )
    return trainer.step(step)[0], found


def perturb(trainer, scale=0.02):
    """Move the policy away from its start, the same way in every process."""
    import torch
    from torch.distributed.tensor import DTensor, distribute_tensor

    generator = torch.Generator().manual_seed(1)
    for parameter in trainer.policy.parameters.values():
        noise = scale * torch.randn(parameter.shape, generator=generator).to(parameter.device)
        if isinstance(parameter, DTensor):
            noise = distribute_tensor(noise, parameter.device_mesh, parameter.placements)
        parameter.detach().add_(noise)
    trainer.policy.refresh_actor()


def without_times(lines):
    """What two runs of one config must agree on. Nulls are left out, since `pytest.approx` cannot take them."""
    return [{name: v for name, v in line.items() if v is not None and not name.startswith("time/")} for line in lines]
