import pytest
import torch

import opera_kernels as ok
from tests.scoring.compare import TRUNK, assert_same_values
from tests.tiny import plain_logprobs, tiny_model


def test_scoring_leaves_the_cache_unchanged(model):
    cache = ok.PrefixCache(model, max_tokens=2).extend(TRUNK)
    first, _, again = (cache.score(reference) for reference in ([5, 6, 7, 8, 9], [20, 21, 22], [5, 6, 7, 8, 9]))
    assert torch.equal(first, again)
    assert first.shape == ()
    assert not first.requires_grad
    assert len(cache) == len(TRUNK)
    assert_same_values(first, plain_logprobs(model, TRUNK, [5, 6, 7, 8, 9]).sum())


def test_forks_grow_apart(model):
    cache = ok.PrefixCache(model).extend(TRUNK[:4])
    fork = cache.fork().extend([70, 71])
    cache.extend(torch.tensor(TRUNK[4:])).extend([])
    assert_same_values(fork.score([5, 6], reduction="mean"), plain_logprobs(model, [*TRUNK[:4], 70, 71], [5, 6]).mean())
    assert_same_values(cache.score([5], temperature=0.5), plain_logprobs(model, TRUNK, [5], 0.5).sum())


def test_the_context_is_not_computed_again(model):
    cache, passes = ok.PrefixCache(model).extend(TRUNK), []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    cache.extend([3, 4]).score([5, 6, 7])
    assert passes == [2, 3]


def test_a_failed_extension_changes_nothing(model):
    cache = ok.PrefixCache(model).extend(TRUNK)
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        cache.extend([3, 4])
    assert_same_values(cache.extend([9]).score([5]), plain_logprobs(model, [*TRUNK, 9], [5]).sum())


def fused_step(model):
    plain_logprobs(model, TRUNK, [5]).sum().backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda model: model.load_state_dict(tiny_model(seed=1).state_dict()),
        lambda model: model.model.layers[0].mlp.up_proj.weight.data.mul_(2),
        lambda model: model.model.norm.weight.detach()[7].add_(1),
        lambda model: model.bfloat16(),
    ],
    ids=["optimizer", "load", "data", "one value", "dtype"],
)
def test_changed_weights_are_refused(model, change):
    cache = ok.PrefixCache(model).extend(TRUNK)
    change(model)
    for use in (cache.score, cache.extend, cache.fork().score):
        with pytest.raises(RuntimeError, match="weights have changed"):
            use([5])


def test_a_disabled_adapter_counts_as_changed_weights(model):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    cache = ok.PrefixCache(model).extend(TRUNK)
    with model.disable_adapter(), pytest.raises(RuntimeError, match="weights have changed"):
        cache.score([5])
    assert_same_values(cache.score([5]), plain_logprobs(model, TRUNK, [5]).sum())


def test_bad_input_is_named():
    cache = ok.PrefixCache(tiny_model(max_position_embeddings=8))
    with pytest.raises(ValueError, match="context 0 is empty"):
        cache.score([5])
    with pytest.raises(ValueError, match="id 416, outside"):
        cache.extend([416])
    with pytest.raises(ValueError, match="9 positions, but the model has 8"):
        cache.extend([3] * 9)
    with pytest.raises(ValueError, match="10 positions, but the model has 8"):
        cache.extend([3] * 7).score([4, 5, 6])
