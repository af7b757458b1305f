"""What we know of Hugging Face models: their wrappers and limits, and which of them can take a packed tree."""

from typing import Any

import torch
from torch import nn

# Each is tested against its own eager forward pass.
TREE_MODEL_TYPES = frozenset({
    "cohere", "cohere2", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2", "gpt_neox", "gpt_oss", "granite",
    "granitemoe", "llama", "mistral", "mixtral", "olmo2", "olmo3", "phi", "phi3", "phimoe", "qwen2", "qwen2_moe",
    "qwen3", "qwen3_moe", "smollm3", "starcoder2",
})  # fmt: skip
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_FIXED_ROPE_TYPES = {"default", "linear", "yarn", "llama3"}


def unwrap(model: nn.Module) -> Any:
    """The Hugging Face language model inside DDP, FSDP, PEFT or `torch.compile` wrappers."""
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None or inner.get_output_embeddings() is None or inner.config.is_encoder_decoder:
        found = type(model if inner is None else inner).__name__
        raise TypeError(f"expected a Hugging Face causal language model (AutoModelForCausalLM), got {found}")
    return inner


def input_device(inner: Any) -> torch.device:
    embedding = inner.get_input_embeddings()
    device = next(embedding.parameters()).device
    # An offloaded model's weights lie on the meta device, and its hooks move inputs to where they are needed.
    return torch.device("cpu") if device.type == "meta" else device


def max_positions(model: nn.Module) -> int | None:
    """How many tokens a context and its reference may have together, or None if the model sets no limit."""
    config = unwrap(model).config.get_text_config()
    # YaRN is switched on in a config without raising max_position_embeddings.
    stretched = [
        int(rope["factor"] * rope["original_max_position_embeddings"])
        for rope in _ropes(config)
        if rope["rope_type"] == "yarn" and rope.get("factor") and rope.get("original_max_position_embeddings")
    ]
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    return max([stated, *stretched, 0]) or None


def takes_tree(model: nn.Module, longest: int) -> bool:
    """Whether sequences of up to `longest` tokens go through this model as a tree, and not in plain passes."""
    return tree_obstacle(unwrap(model), list(model.modules()), longest) is None


def tree_obstacle(inner: Any, modules: list[nn.Module], longest: int) -> str | None:
    """Why packing sequences of up to `longest` tokens would change this model's results, or None if it would not."""
    config = inner.config
    if config.model_type not in TREE_MODEL_TYPES:
        return f"model type {config.model_type!r} is not among those verified"
    if not any(base.__module__.startswith("transformers.models.") for base in type(inner).__mro__):
        return "the model runs its own code"
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        return f"it has layers of type {min(others)!r}"
    if inner.dtype == torch.float64:
        return "the kernels do not compute in float64"
    if not is_causal(config):
        return "its attention is not causal"
    if not has_fixed_rope(config, longest):
        return "its rotary frequencies depend on the length of sequences this long"
    learns_prompt = any("prompt_encoder" in module._modules for module in modules)
    if learns_prompt or any(map(_reads_whole_sequence, getattr(inner, "peft_config", {}).values())):
        return "its PEFT adapter adds tokens or reads the whole sequence"
    return None


def is_causal(config: Any) -> bool:
    return getattr(config, "is_causal", None) is not False and not getattr(config, "use_bidirectional_attention", False)


def has_fixed_rope(config: Any, longest: int) -> bool:
    """Whether every sequence of up to `longest` tokens gets the same rotary embedding."""

    def is_fixed(rope: dict[str, Any]) -> bool:
        kind = rope["rope_type"]
        # phimoe rescales by length under every type but the default.
        if kind == "longrope" or (config.model_type == "phimoe" and kind != "default"):
            return longest <= rope.get("original_max_position_embeddings", 0)
        return kind in _FIXED_ROPE_TYPES or (kind == "dynamic" and longest < config.max_position_embeddings)

    return all(map(is_fixed, _ropes(config)))


def head_options(config: Any) -> dict[str, Any]:
    """What the model does to its logits after the head. Other families give these fields other meanings."""
    match config.model_type:
        case "gemma2" | "gemma3_text":
            return {"softcap": config.final_logit_softcapping}
        case "granite" | "granitemoe":
            return {"logit_scale": 1 / config.logits_scaling}
        case "cohere" | "cohere2":
            return {"logit_scale": config.logit_scale}
    return {}


def _ropes(config: Any) -> list[dict[str, Any]]:
    """The rotary settings: none, one for the model, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [rope for rope in (parameters, *parameters.values()) if isinstance(rope, dict) and "rope_type" in rope]


def _reads_whole_sequence(peft_config: Any) -> bool:
    activated = getattr(peft_config, "alora_invocation_tokens", None)
    return bool(activated) or peft_config.peft_type in ("ADAPTION_PROMPT", "XLORA")
