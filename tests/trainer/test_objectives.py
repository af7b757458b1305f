import copy
import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch

from tests.tiny import plain_logprobs, tiny_model
from tests.trainer.support import CHECKSUM, ROWS, checksum, gradients, make_config, perturb, replay
from trainer.objectives import ClippedLoss, Rollout, _reinforce, leave_one_out, rloo_terms, standardised
from trainer.rl import RlTrainer
from trainer.update import Term, backward, learning_rate, micro_batches

END, CLOSE, LETTER, NEWLINE = range(4)
# Everything that a model with those four tokens can write in two steps, stopping at the closing tag.
TRACES = [[END], [CLOSE], *([first, second] for first in (LETTER, NEWLINE) for second in range(4))]
PROMPT, REFERENCE = [LETTER, NEWLINE], [LETTER, LETTER]


@pytest.fixture(scope="module")
def four_token_dir(tmp_path_factory):
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE({"<end>": END, "</think>": CLOSE, "a": LETTER, "\n": NEWLINE}, []))
    core.decoder = decoders.Fuse()
    core.add_tokens(["</think>"])
    folder = tmp_path_factory.mktemp("four")
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(folder)
    tiny_model(vocab_size=4, eos_token_id=END, pad_token_id=None, bos_token_id=None).save_pretrained(folder)
    return folder


def target_logprobs(model, trace):
    reasoning = [token for token in trace if token in (LETTER, NEWLINE)]
    return plain_logprobs(model, [*PROMPT, *reasoning, CLOSE, NEWLINE, NEWLINE], [*REFERENCE, END]).double()


FORMULAS = {
    "logprob": lambda logp_T: logp_T.sum(),
    "avg_logprob": lambda logp_T: logp_T.mean(),
    "probability": lambda logp_T: logp_T.sum().exp(),
    "avg_prob": lambda logp_T: logp_T.exp().mean(),
    "geo_prob": lambda logp_T: logp_T.mean().exp(),
    "jepo": lambda logp_T: logp_T.sum(),
}


@pytest.mark.parametrize(
    "reward, size, temperature, kl, penalty",
    [
        *((name, 2, 1.0, 0, 0) for name in FORMULAS),
        ("logprob", 3, 0.7, 0.3, 0.5),
        ("jepo", 3, 0.7, 0.3, 0.5),
    ],
)
def test_the_expected_gradient_over_every_group_is_the_true_one(
    four_token_dir, tmp_path, reward, size, temperature, kl, penalty
):
    options = {"min_length": 2, "length_penalty": penalty} if penalty else {}
    settings = {"reward": reward, "reward_options": options, "temperature": temperature, "kl": kl, "group_size": size}
    settings |= {"algorithm": "rloo", "max_new_tokens": 2, "prompts_per_step": 1}
    trainer = RlTrainer(make_config(four_token_dir, tmp_path, rows=[{"prompt": "a\n", "reference": "aa"}], **settings))
    start = copy.deepcopy(trainer.policy.inner).cpu()
    perturb(trainer, 0.05)
    model = copy.deepcopy(trainer.policy.inner).cpu()

    def trace_logprobs(model):
        return torch.stack([plain_logprobs(model, PROMPT, trace, temperature).double().sum() for trace in TRACES])

    logp_Z = trace_logprobs(model)
    assert logp_Z.exp().sum().item() == pytest.approx(1)
    value_Z = torch.stack([FORMULAS[reward](target_logprobs(model, trace)) for trace in TRACES])
    shortfall_Z = torch.tensor([len([token for token in trace if token != END]) - 2.0 for trace in TRACES])
    extra = (logp_Z.exp() * (penalty * shortfall_Z - kl * (logp_Z - trace_logprobs(start).detach()))).sum()
    if reward == "jepo":
        index_GN = torch.tensor(list(itertools.product(range(len(TRACES)), repeat=size)))
        pooled_G = value_Z[index_GN].logsumexp(1) - math.log(size)
        objective = (logp_Z[index_GN].sum(1).exp() * pooled_G).sum() + size * extra  # JEPO sums over the group.
    else:
        objective = (logp_Z.exp() * value_Z).sum() + extra
    expected = torch.autograd.grad(-objective, list(model.parameters()))

    (example,), groups = trainer.examples, list(itertools.combinations_with_replacement(range(len(TRACES)), size))
    drafts = [[replay(trainer, example, TRACES[z], logp_Z[z].item()) for z in group] for group in groups]
    assert all(draft.done for group in drafts for draft in group)
    rollouts, _ = trainer.reward([example] * len(groups), drafts)
    trainer.compare_with_start([rollout for group in rollouts for rollout in group])
    terms = []
    for group, members in zip(groups, rollouts, strict=True):
        orders = math.factorial(size) / math.prod(map(math.factorial, Counter(group).values()))
        chance = orders * logp_Z[list(group)].sum().exp().item()
        for term in rloo_terms(members, trainer.config):
            terms.append(term._replace(loss=lambda x, f=term.loss, p=chance: {"loss": p * f(x)["loss"]}))
    backward(trainer.policy, terms)
    scale = max(gradient.abs().max().item() for gradient in expected)
    actual = [parameter.grad.cpu() for parameter in trainer.policy.parameters.values()]
    torch.testing.assert_close(actual, list(expected), rtol=0, atol=2e-5 * scale)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("temperature, kl, updates", [(1.0, 0.0, 1), (0.7, 0.1, 2)])
def test_grpo_equals_trl_on_trls_own_batch(model_dir, tokenizer, tmp_path, temperature, kl, updates):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = ROWS[:2]
    settings = {"temperature": temperature, "kl": kl, "updates_per_step": updates, "max_grad_norm": 1e9}
    ours = RlTrainer(make_config(model_dir, tmp_path, rows=rows, group_size=4, micro_batch_tokens=50, **settings))
    arguments = trl.GRPOConfig(
        output_dir=str(tmp_path / "trl"), loss_type="dapo", use_bias_correction_kl=False, beta=kl, epsilon=0.2,
        temperature=temperature, num_generations=4, per_device_train_batch_size=8, num_iterations=updates,
        max_completion_length=12, bf16=False, gradient_checkpointing=False, report_to="none",
        generation_kwargs={"sequence_bias": [[[tokenizer.eos_token_id], 5.0]]},  # For lengths that differ.
    )  # fmt: skip
    prompts = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    theirs = trl.GRPOTrainer(
        str(model_dir),
        lambda completion_ids, **_: [checksum(ids) for ids in completion_ids],
        arguments,
        train_dataset=datasets.Dataset.from_list(prompts),
    )
    theirs.current_gradient_accumulation_steps = 1
    perturb(ours)
    theirs.model.train().load_state_dict(ours.policy.inner.state_dict())
    batch = theirs._generate_and_score_completions([prompt for prompt in prompts for _ in range(4)])
    completions = [
        ids[mask.bool()].tolist() for ids, mask in zip(batch["completion_ids"], batch["completion_mask"], strict=True)
    ]
    assert len({len(ids) for ids in completions}) > 2

    losses, found = [], []

    def compare_and_move():
        theirs.model.load_state_dict(ours.policy.inner.state_dict())
        losses.append(theirs.compute_loss(theirs.model, batch))
        expected = torch.autograd.grad(losses[-1], list(theirs.model.parameters()))
        found.append(([parameter.grad.clone() for parameter in ours.policy.parameters.values()], list(expected)))
        perturb(ours)  # Far enough for the next update to clip.

    ours.batch = lambda step: ours.examples
    ours.sample = lambda step, own: [[replay(ours, e, ids) for ids in completions[4 * i : 4 * i + 4]] for i, e in own]
    ours.optimizer.step = compare_and_move
    metrics, _ = ours.step(1)
    assert len(found) == updates
    assert metrics["loss"] == pytest.approx(np.mean([loss.item() for loss in losses]), abs=1e-5)
    for actual, expected in found:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert (theirs._metrics["train"]["clip_ratio/region_mean"][-1] > 0) == (updates > 1)


@pytest.mark.parametrize("advantages", [standardised, leave_one_out])
@pytest.mark.parametrize("values", [[0.3] * 7, [5.0], [None, 2.0], [None, None], []])
def test_groups_without_variance_get_exactly_zero(advantages, values):
    assert advantages(values) == [0.0] * len(values)


def test_a_missing_reward_is_left_out_of_the_baseline():
    assert leave_one_out([1.0, None, 3.0]) == [-2.0, 0.0, 2.0]
    unit = 1 / (math.sqrt(2) + 1e-4)
    assert standardised([1.0, None, 3.0]) == pytest.approx([-unit, 0.0, unit])


@pytest.mark.parametrize("junk", [torch.nan, -torch.inf, -1e30, 1e30])
def test_values_on_tokens_that_are_no_actions_change_nothing(model_dir, tmp_path, junk):
    config = make_config(model_dir, tmp_path, kl=0.1)

    def run(filler):
        actions_T, start_T = torch.tensor([False, True, True]), torch.tensor([-filler, -1.5, -2.0])
        logp_T = torch.tensor([filler, -1.0, -3.0], requires_grad=True)
        values = ClippedLoss(Rollout(None, None, None, actions_T, [], False, start_T), 0.7, config, 2)(logp_T)
        reinforced = _reinforce(actions_T, 0.7, logp_T)["loss"]
        return values, reinforced, torch.autograd.grad(values["loss"] + reinforced, logp_T)

    torch.testing.assert_close(run(junk), run(0.0), rtol=0, atol=0)


def test_the_first_update_has_ratio_one_and_the_sampling_distribution(model_dir, tmp_path):
    trainer = RlTrainer(make_config(model_dir, tmp_path, temperature=0.5, kl=0))
    groups = trainer.sample(1, list(enumerate(trainer.batch(1))))
    model, total = copy.deepcopy(trainer.policy.inner).cpu(), 0
    tokens = sum(len(draft.ids) for group in groups for draft in group)
    for group in groups:
        values = torch.tensor([checksum(draft.ids) for draft in group])
        for draft, advantage in zip(group, (values - values.mean()) / (values.std() + 1e-4), strict=True):
            logp = plain_logprobs(model, draft.context, draft.ids, 0.5).sum()
            assert draft.logprob == pytest.approx(logp.item(), abs=1e-4)
            total = total - advantage * logp / tokens
    total.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients(trainer)[1], expected, check_device=False)


@pytest.mark.parametrize("reward, algorithm", [(CHECKSUM, "grpo"), ("logprob", "rloo"), ("jepo", "rloo")])
def test_completions_of_1_and_9_tokens_give_one_gradient_in_any_micro_batches(model_dir, tmp_path, reward, algorithm):
    def run(budget, **settings):
        settings |= {"reward": reward, "algorithm": algorithm, "micro_batch_tokens": budget, "prompts_per_step": 1}
        trainer = RlTrainer(make_config(model_dir, tmp_path, group_size=2, kl=0.1, **settings))
        perturb(trainer)
        trainer.sample = lambda step, own: [[replay(trainer, own[0][1], ids) for ids in ([2], [*range(20, 28), 2])]]
        metrics, found = gradients(trainer)
        return metrics["loss"], found

    expected = run(1000)
    torch.testing.assert_close(run(1), expected)
    torch.testing.assert_close(run(1000, gradient_checkpointing=True), expected)


@pytest.mark.parametrize("reward, algorithm", [(CHECKSUM, "grpo"), ("logprob", "rloo")])
def test_a_step_of_masked_completions_is_finite_and_has_no_gradient(model_dir, tmp_path, reward, algorithm):
    settings = {"reward": reward, "algorithm": algorithm, "mask_truncated": True, "max_new_tokens": 2}
    metrics, found = gradients(RlTrainer(make_config(model_dir, tmp_path, **settings)))
    assert (metrics["truncated"], metrics["loss"]) == (1, 0)
    assert all(math.isfinite(value) for value in metrics.values() if value is not None)
    assert found and not any(gradient.any() for gradient in found.values())


@pytest.mark.parametrize("loss", [lambda x: x.sum() * torch.nan, lambda x: (x - x.detach()).sqrt().sum()])
def test_a_loss_or_gradient_that_is_not_finite_stops_before_the_weights_change(model_dir, tmp_path, loss):
    trainer = RlTrainer(make_config(model_dir, tmp_path))
    before = copy.deepcopy(trainer.policy.inner.state_dict())
    with pytest.raises(FloatingPointError, match=r"nan|inf"):
        trainer.update([Term(np.array([1, 5]), np.array([6, 7]), lambda logp_T: {"loss": loss(logp_T)})])
    torch.testing.assert_close(trainer.policy.inner.state_dict(), before, rtol=0, atol=0)


def test_micro_batches_count_a_shared_prompt_once_and_keep_temperatures_apart():
    prompt = np.arange(10)
    terms = [Term(prompt, np.full(length, 20 + length), None) for length in (3, 4, 5, 30)]
    terms.insert(1, Term(prompt, np.full(1, 20), None, 0.5))
    assert [[len(term.target) for term in batch] for batch in micro_batches(terms, 17)] == [[1], [3, 4], [5], [30]]


def test_the_rate_warms_up_and_then_follows_half_a_cosine(model_dir, tmp_path):
    config = make_config(model_dir, tmp_path, learning_rate=1.0, steps=6, warmup_steps=2, schedule="cosine")
    rates = [learning_rate(config, step) for step in range(1, 7)]
    assert rates == pytest.approx([0.5, 1, 1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5])
