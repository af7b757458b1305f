import pytest
import torch
from peft import LoraConfig, get_peft_model

from opera_kernels.eager import onednn
from tests.tiny import plain_logprobs, tiny_model
from tests.trainer.support import make_config
from tests.trainer.tape import Tape
from trainer import decoder, replay, sampling
from trainer.sampling import Draft, draw, sample
from trainer.task import Completion, Task

CONTEXTS = [[1, 5, 6, 7, 8, 9, 10], [1, 11], [1, 5, 6, 7, 8, 9, 10], [1, 12, 13]]
LIMITS = [9, 2, 5, 12]


def drafts(stop_ids=frozenset()):
    return [
        Draft(context, limit, stop_ids, [i]) for i, (context, limit) in enumerate(zip(CONTEXTS, LIMITS, strict=True))
    ]


def greedy(model, context, count):
    ids = list(context)
    for _ in range(count):
        ids.append(model(torch.tensor([ids], device=model.device), use_cache=False).logits[0, -1].argmax().item())
    return ids[len(context) :]


@pytest.mark.parametrize(
    "kind, options",
    [
        ("llama", {"attn_implementation": "sdpa"}),
        ("mistral", {"sliding_window": 4}),
        ("gpt2", {"max_position_embeddings": 16}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_greedy_batches_equal_uncached_passes(kind, options, monkeypatch):
    monkeypatch.setattr(decoder, "ROOM", 3)
    model, batch = tiny_model(kind, **options), drafts()
    sample(model, batch, batch=4, temperature=0)
    assert [draft.ids for draft in batch] == [greedy(model, *row) for row in zip(CONTEXTS, LIMITS, strict=True)]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", sorted(replay.MODEL_TYPES))
def test_replayed_steps_equal_uncached_passes(kind, lora, device, monkeypatch):
    monkeypatch.setattr(decoder, "ROOM", 8)
    model, batch, shapes = tiny_model(kind, sliding_window=None).to(device), drafts(), []
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    record = replay.record if device == "cuda" else lambda step, _: Tape(step)
    monkeypatch.setattr(
        replay, "record", lambda step, on: shapes.append(len(step.__self__.mask_BT)) or record(step, on)
    )
    monkeypatch.setattr(replay, "DEVICES", (device,))
    sample(model, batch, batch=4, temperature=0)
    assert [draft.ids for draft in batch] == [greedy(model, *row) for row in zip(CONTEXTS, LIMITS, strict=True)]
    assert shapes == [3, 2, 1]
    for draft in batch:
        assert draft.logprob == pytest.approx(plain_logprobs(model, draft.context, draft.ids).sum().item(), abs=1e-4)


@pytest.mark.parametrize(
    "kind, options",
    [
        ("mistral", {"sliding_window": 4}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("gpt2", {}),
    ],
)
def test_steps_that_depend_on_the_length_are_not_replayed(kind, options, monkeypatch):
    monkeypatch.setattr(replay, "DEVICES", ("cpu",))
    assert replay.can_replay(tiny_model()) and not replay.can_replay(tiny_model(kind, **options))


def test_finished_rows_that_wait_in_the_batch_stay_within_the_positions(monkeypatch):
    monkeypatch.setattr(sampling, "IDLE_SHARE", 1)
    model = tiny_model("gpt2", max_position_embeddings=16)
    batch = [Draft([3] * 14, 2, frozenset(), [0]), Draft([4], 15, frozenset(), [1])]
    sample(model, batch, batch=2, temperature=0)
    assert [draft.ids for draft in batch] == [greedy(model, [3] * 14, 2), greedy(model, [4], 15)]


def test_equal_contexts_are_prefilled_once_and_finished_rows_are_dropped(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    sample(model, drafts(), batch=4)
    assert shapes == [(3, 7), (4, 1)] + [(3, 1)] * 3 + [(2, 1)] * 4 + [(1, 1)] * 3


def test_a_draft_depends_on_its_seed_and_not_on_its_batch(model):
    together, alone = drafts(), drafts()
    sample(model, together, batch=4)
    sample(model, alone, batch=1)
    assert [draft.ids for draft in together] == [draft.ids for draft in alone]
    assert together[0].ids[:5] != together[2].ids


def test_recorded_logprobs_are_those_of_the_sampling_temperature(model):
    batch = drafts()
    sample(model, batch, batch=4, temperature=0.5, scored_at=0.5)
    for draft in batch:
        assert draft.logprob == pytest.approx(
            plain_logprobs(model, draft.context, draft.ids, 0.5).sum().item(), abs=1e-4
        )


@pytest.mark.parametrize(
    "temperature, top_k, top_p, weights",
    [
        (1.0, 0, 1.0, [1, 4, 0, 2, 3]),
        (0.5, 0, 1.0, [1, 16, 0, 4, 9]),
        (1.0, 2, 1.0, [0, 4, 0, 0, 3]),
        (1.0, 0, 0.75, [0, 4, 0, 2, 3]),
        (1.0, 3, 0.75, [0, 4, 0, 0, 3]),
        (1.0, 99, 1.0, [1, 4, 0, 2, 3]),
    ],
)
def test_draws_follow_the_distribution(temperature, top_k, top_p, weights):
    count = 100 * sum(weights)
    uniform_B = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    logits_BV = torch.tensor([1.0, 4, 0, 2, 3]).log().expand(count, -1)
    drawn = draw(logits_BV, uniform_B, temperature, top_k, top_p).bincount(minlength=5)
    assert drawn.tolist() == [100 * weight for weight in weights]


def test_any_stop_id_finishes_a_draft_and_is_its_last_action(model):
    first, second = greedy(model, CONTEXTS[1], 2)
    model.generation_config.pad_token_id = second  # The pad id is a stop id, as in many models.
    batch = [Draft(CONTEXTS[1], 2, frozenset({415, second}), [0]), Draft(CONTEXTS[0], 6, frozenset({415}), [0])]
    sample(model, batch, batch=2, temperature=0)
    assert (batch[0].ids, batch[0].sampled, batch[0].stopped) == ([first, second], [True, True], True)
    assert (len(batch[1].ids), batch[1].stopped) == (6, False)


def test_a_checkpointed_model_in_train_mode_samples_alike_and_is_restored(model):
    expected = greedy(model, CONTEXTS[0], LIMITS[0])
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    batch = drafts()
    sample(model.train(), batch, batch=4, temperature=0)
    assert batch[0].ids == expected
    assert model.training and not any("forward" in vars(module) for module in model.modules() if not module._modules)


def test_nan_logits_stop_sampling(model):
    model.lm_head.weight.detach()[3] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        sample(model, drafts(), batch=4)


def completion(model, model_dir, tmp_path, answer, **settings):
    task = Task(make_config(model_dir, tmp_path, max_new_tokens=24, **settings))
    task.bind(model)
    return task, Completion(task, task.read(task.config.data, ())[0].prompt, [0], answer=answer)


@pytest.mark.parametrize("answer", [False, True])
def test_inserted_tags_are_no_actions_and_condition_what_follows(model, model_dir, tmp_path, answer):
    task, draft = completion(model, model_dir, tmp_path, answer, prefill=True, reasoning_budget=9)
    sample(model, [draft], batch=1)
    opening, closing = task.ids("<think>\n"), task.ids("</think>")
    rest = 24 - 9 - len(closing) if answer else 0
    assert draft.ids[: len(opening)] == opening and draft.ids[9 : 9 + len(closing)] == closing
    assert (
        draft.sampled == [False] * len(opening) + [True] * (9 - len(opening)) + [False] * len(closing) + [True] * rest
    )
    logp_T = plain_logprobs(model, draft.context, draft.ids)
    assert draft.logprob == pytest.approx(logp_T[torch.tensor(draft.sampled)].sum().item(), abs=1e-4)


@pytest.mark.parametrize("answer", [False, True])
def test_the_models_own_closing_tag_is_seen_however_it_is_split(model, model_dir, tmp_path, answer):
    task, draft = completion(model, model_dir, tmp_path, answer, reasoning_budget=12)
    for character in "a</think>":
        assert not draft.done
        draft.accept(*task.ids(character), 0.0, 0.0)
    assert draft.done != answer
    while not draft.done:
        draft.accept(*task.ids("a"), 0.0, 0.0)
    assert all(draft.sampled)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_either_cpu_product_samples_alike_and_leaves_the_model_as_it_was(model, monkeypatch):
    drafts = []
    monkeypatch.setattr(onednn, "on_amd", lambda: True)
    for chosen in (False, True):
        monkeypatch.setattr(onednn, "beats_blas", lambda chosen=chosen: chosen)
        drafts.append(Draft([1, 7, 9], 8, frozenset(), [0]))
        sample(model, drafts[-1:], batch=1)
    assert drafts[0].ids == drafts[1].ids and drafts[0].logprob == pytest.approx(drafts[1].logprob, abs=1e-4)
    assert not any("forward" in vars(module) for module in model.modules())
