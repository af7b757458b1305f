"""Every verified model type, and the guards around them, against the model's own eager forward pass."""

import sys
import warnings

import accelerate
import pytest
import torch
from torch import nn

import opera_kernels as ok
from opera_kernels.eager import onednn
from opera_kernels.ops.backends import use_backend
from opera_kernels.scoring import TREE_MODEL_TYPES, adapter, default_max_tokens, layers, max_positions
from tests.scoring.compare import (
    PAIRS,
    TRUNK,
    assert_matches_plain,
    assert_same_gradients,
    assert_same_values,
    gradients,
    ours,
    plain,
)
from tests.tiny import plain_logprobs, tiny_model

pytestmark = pytest.mark.filterwarnings("error:scoring with plain forward passes")

MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 4}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Each family with its particular features switched on.
FEATURES = {
    "cohere": {"logit_scale": 0.25},
    "cohere2": {"logit_scale": 0.25, **MIXED},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 5, **MIXED},
    "gemma3_text": {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 5, **MIXED},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": {**EXPERTS, **MIXED},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2},
    "granitemoe": {"logits_scaling": 4.0, **EXPERTS},
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "mixtral": {"sliding_window": 4, **EXPERTS},
    "olmo3": MIXED,
    "phi3": {"sliding_window": 4},
    "phimoe": {"sliding_window": 4, "lm_head_bias": True, **EXPERTS},
    "qwen2": QWEN_WINDOW,
    "qwen2_moe": {"shared_expert_intermediate_size": 16, **QWEN_WINDOW, **QWEN_EXPERTS},
    "qwen3": QWEN_WINDOW,
    "qwen3_moe": {**QWEN_WINDOW, **QWEN_EXPERTS},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4},
    "starcoder2": {"sliding_window": 4},
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 10,
}


def assert_cache_matches_plain(model):
    cache = ok.PrefixCache(model).extend(TRUNK[:3]).extend(TRUNK[3:])
    assert_same_values(cache.score([5, 6, 7], reduction="none"), plain_logprobs(model, TRUNK, [5, 6, 7]))


def featured_model(model_type):
    model = tiny_model(model_type, **FEATURES.get(model_type, {}))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name:  # These start as constants, which would hide a missing term.
            parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    return model


@pytest.mark.parametrize("model_type", sorted(TREE_MODEL_TYPES))
def test_verified_model_matches_its_eager_forward(model_type, device):
    model = featured_model(model_type).to(device)
    assert_matches_plain(model)
    assert_cache_matches_plain(model)


@pytest.mark.parametrize("model_type", sorted(TREE_MODEL_TYPES))
def test_the_layers_used_on_a_gpu_match_the_models_own(model_type, device, monkeypatch):
    monkeypatch.setattr(adapter, "faster_layers", lambda modules, _: layers.faster_layers(modules, "cuda"))
    monkeypatch.setattr(layers, "kernels_for", use_backend("triton")(layers.kernels_for))
    model = featured_model(model_type).to(device)
    assert_same_gradients(gradients(model, ours(model)), gradients(model, plain(model)))
    with torch.no_grad():
        assert_same_values(ours(model, PAIRS[:2]), plain(model, PAIRS[:2]))


@torch.no_grad()
def test_a_gpus_layers_work_in_a_compiled_model_whose_graph_breaks(model, monkeypatch):
    monkeypatch.setattr(adapter, "faster_layers", lambda modules, _: layers.faster_layers(modules, "cuda"))
    for layer in model.model.layers:
        layer.self_attn.q_proj.register_forward_hook(torch.compiler.disable(lambda *_: None))
    assert_same_values(ours(torch.compile(model, backend="eager")), plain(model))


@torch.no_grad()
@pytest.mark.parametrize("runs_twice", [False, True])
def test_the_last_mlp_sees_only_the_rows_that_are_scored(model, runs_twice):
    if runs_twice:
        model.model.layers[0] = model.model.layers[1]
    pairs, rows = [(TRUNK, [5, 6])], []
    expected = plain(model, pairs)
    model.model.layers[1].mlp.up_proj.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    assert_same_values(ours(model, pairs), expected)
    assert rows == ([13, 2] if runs_twice else [2])


def test_a_gpus_layers_leave_out_what_others_have_changed(model, monkeypatch):
    def swapped():
        return [
            type(module).__name__ for module, *_ in layers.faster_layers(list(model.model.layers[0].modules()), "cuda")
        ]

    assert swapped() == ["LlamaAttention", "LlamaMLP", "LlamaRMSNorm", "LlamaRMSNorm"]
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, inputs, output: 2 * output)
    monkeypatch.setattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb", lambda *inputs: inputs[:2])
    assert swapped() == ["LlamaRMSNorm", "LlamaRMSNorm"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@pytest.mark.parametrize("model_type", ["llama", "phi", "qwen2_moe"])
@pytest.mark.parametrize("on_onednn", [False, True])
def test_swapped_linear_layers_match_the_models_own(model_type, on_onednn, monkeypatch):
    monkeypatch.setattr(onednn, "on_amd", lambda: True)
    monkeypatch.setattr(onednn, "beats_blas", lambda: on_onednn)
    model = featured_model(model_type)
    model.model.layers[0].self_attn.q_proj.requires_grad_(False)
    assert_matches_plain(model)
    assert_cache_matches_plain(model)
    with layers.with_faster_layers(model):
        assert adapter.Adapter(model).fuses_head


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
        LONGROPE | {"original_max_position_embeddings": 15},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope_takes_the_tree_within_its_limit(rope):
    assert_matches_plain(tiny_model(rope_parameters={"rope_theta": 10000.0, **rope}, max_position_embeddings=32))


def test_yarn_extends_the_positions():
    rope = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 32}
    assert max_positions(tiny_model("qwen3", rope_parameters=rope, max_position_embeddings=40)) == 128


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("bloom", {}),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}),
        ("llama4_text", {"attention_chunk_size": 4, "intermediate_size_mlp": 48, "num_local_experts": 2}),
    ],
)
def test_other_models_get_plain_passes_and_one_warning(model_type, settings):
    model = tiny_model(model_type, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_matches_plain(model)
        assert_cache_matches_plain(model)
    assert sum(f"{model_type!r} is not among those verified" in str(w.message) for w in caught) == 1


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("llama", {"rope_parameters": LONGROPE, "max_position_embeddings": 40}, "rotary frequencies"),
        ("llama", {"is_causal": False}, "not causal"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
    ],
)
@torch.no_grad()
def test_sequences_that_would_affect_each_other_run_alone(model_type, settings, reason):
    model = tiny_model(model_type, **settings)
    expected = []
    for context, reference in PAIRS:
        logprobs = model(torch.tensor([context + reference])).logits[0, len(context) - 1 : -1].log_softmax(-1)
        expected.append(logprobs[range(len(reference)), reference])
    with pytest.warns(UserWarning, match=reason):
        assert_same_values(ours(model), torch.cat(expected))
    cache = ok.PrefixCache(model).extend(TRUNK[:3]).extend(TRUNK[3:])
    assert_same_values(cache.score([5, 6, 7], reduction="none"), expected[1])


@torch.no_grad()
def test_a_model_loaded_for_flash_attention_takes_the_tree(model):
    expected = plain(model)
    model.config._attn_implementation = "flash_attention_2"
    assert_same_values(ours(model), expected)
    assert model.config._attn_implementation == "flash_attention_2"


def test_a_layer_that_runs_twice(model):
    model.model.layers[1] = model.model.layers[0]
    assert_matches_plain(model)
    assert_cache_matches_plain(model)


@torch.no_grad()
def test_a_model_that_accelerate_has_offloaded(model, tmp_path):
    expected = plain(model)
    assert_same_values(ours(accelerate.disk_offload(model, tmp_path, "cpu"), max_tokens=9), expected)


def test_a_float64_model_gets_plain_passes(model):
    with pytest.warns(UserWarning, match="float64"):
        assert_matches_plain(model.double())


def test_configs_that_name_their_sizes_otherwise(model):
    assert max_positions(tiny_model("mpt", max_seq_len=24, max_position_embeddings=None)) == 24
    expected = default_max_tokens(model)
    vars(model.config)["intermediate_size"] = [8, model.config.intermediate_size]  # As in Gemma 3n.
    assert default_max_tokens(model) == expected


def test_a_hook_on_the_head_is_honoured(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 0.5)
    assert_matches_plain(model)


def test_a_head_of_another_class_is_honoured(model):
    model.lm_head = nn.Sequential(model.lm_head, nn.Tanh())
    assert_matches_plain(model)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["layers", "head", "saved head"],
)
def test_lora_is_applied_and_trained(model, settings):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings))
    assert_matches_plain(model)
    with model.disable_adapter(), torch.no_grad():
        assert_same_values(ours(model), plain(tiny_model()))


@torch.no_grad()
def test_prompt_tuning_gets_plain_passes(model):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    logprobs = model(input_ids=torch.tensor([[*TRUNK, 5]])).logits[0, -2:].log_softmax(-1)
    with pytest.warns(UserWarning, match="PEFT adapter"):
        assert_same_values(ours(model, [(TRUNK, [5, 6]), ([4], [5])])[:2], logprobs[[0, 1], [5, 6]])


@torch.no_grad()
def test_replaced_attention_is_refused(model):
    model.model.layers[0].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(RuntimeError, match=r"each of 2 layers .* got 1 calls"):
        ours(model)


@pytest.mark.parametrize("how", ["weights", "autocast"])
@torch.no_grad()
def test_bfloat16_is_as_accurate_as_eager(how, device):
    torch.manual_seed(0)
    trunk = torch.randint(3, 400, (200,)).tolist()
    pairs = [(trunk[:cut], torch.randint(3, 400, (150,)).tolist()) for cut in range(20, 201, 20)]
    model = tiny_model("qwen3").to(device).bfloat16()
    exact = plain(tiny_model("qwen3").bfloat16().double().to(device), pairs)
    with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
        model = model.float() if how == "autocast" else model
        actual, eager = ours(model, pairs, max_tokens=512), plain(model, pairs)
    assert actual.dtype == torch.float32
    assert (actual - exact).norm() <= 1.1 * (eager - exact).norm()
