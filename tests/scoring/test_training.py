"""Scoring inside a training step: dropout, checkpointing, and the state that the model is left in."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from transformers.modeling_layers import GradientCheckpointingLayer

from tests.scoring.compare import PAIRS, TRUNK, assert_same_gradients, assert_same_values, gradients, ours, plain
from tests.tiny import tiny_model

DROPOUT = {
    "gpt2": {"resid_pdrop": 0.5, "attn_pdrop": 0.5, "embd_pdrop": 0.5},
    "starcoder2": {"residual_dropout": 0.5, "attention_dropout": 0.5, "embedding_dropout": 0.5},
    "opt": {"dropout": 0.5, "ffn_dim": 48, "word_embed_proj_dim": 32},  # Plain passes; dropout in the layer itself.
}


def checkpoint(model, how, reentrant):
    if how == "transformers":
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)(
            {"use_reentrant": reentrant}
        )
        return
    kind = wrappers.CheckpointImpl.REENTRANT if reentrant else wrappers.CheckpointImpl.NO_REENTRANT
    wrapper = functools.partial(wrappers.checkpoint_wrapper, checkpoint_impl=kind)
    wrappers.apply_activation_checkpointing(model, wrapper, lambda m: isinstance(m, GradientCheckpointingLayer))


def state(model):
    attributes = [
        {name: value for name, value in vars(module).items() if not name.startswith("_") or callable(value)}
        for module in model.modules()
    ]
    return attributes, copy.deepcopy(vars(model.config))


@pytest.mark.filterwarnings("ignore:scoring with plain")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["transformers", "torch"])
@pytest.mark.parametrize("model_type", DROPOUT)
def test_checkpointing_replays_layers_without_dropout(model_type, how, reentrant):
    model = tiny_model(model_type, **DROPOUT[model_type])
    expected = plain(model)
    expected_gradients = list(gradients(model, expected).values())
    layer = next(module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    calls = []
    next(layer.children()).register_forward_pre_hook(lambda *_: calls.append(None))
    checkpoint(model, how, reentrant)
    before = state(model.train())

    actual = ours(model)
    assert state(model) == before
    assert_same_values(actual, expected)
    assert_same_gradients(dict(enumerate(gradients(model, actual).values())), dict(enumerate(expected_gradients)))
    assert len(calls) == 2
    assert state(model) == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_packed_and_plain_forwards_share_a_backward_pass(model, reentrant):
    expected = gradients(model, 2 * plain(model))
    checkpoint(model.train(), "transformers", reentrant)
    assert_same_gradients(gradients(model, ours(model) + plain(model)), expected)


def test_with_gradients_a_call_is_one_pass(model):
    passes = []
    model.model.embed_tokens.register_forward_hook(lambda *_: passes.append(None))
    assert ours(model, max_tokens=2).requires_grad
    assert len(passes) == 1


def test_autocast_gives_float32_gradients(model, device):
    expected = gradients(model.to(device), plain(model))
    with torch.autocast(device, torch.bfloat16):
        logprobs = ours(model)
    for name, gradient in gradients(model, logprobs).items():
        assert gradient.dtype == torch.float32
        assert torch.cosine_similarity(gradient.flatten(), expected[name].flatten(), dim=0) > 0.99


def test_the_model_is_as_before_after_an_exception(model):
    def fail(*_):
        raise KeyboardInterrupt

    model.train().model.layers[0].eval()
    before, tokens = state(model), model.generate(torch.tensor([TRUNK]), max_new_tokens=4)
    with model.model.layers[1].register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        ours(model)
    assert state(model) == before
    assert torch.equal(model.generate(torch.tensor([TRUNK]), max_new_tokens=4), tokens)


def test_the_model_copies_and_saves_while_a_graph_is_alive(model, tmp_path):
    logprobs = ours(model)
    model.save_pretrained(tmp_path)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), type(model).from_pretrained(tmp_path)):
        assert_same_values(plain(clone), logprobs)


def test_threads_can_score_with_one_model(model):
    before, expected = state(model.train()), plain(model, PAIRS[:2])
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: ours(model, PAIRS[:2]), range(16)):
            assert_same_values(actual, expected)
    assert state(model) == before
