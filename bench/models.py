"""Models with random weights at real shapes, since speed does not depend on the weights' values."""

import functools
from pathlib import Path
from typing import Any

import torch

import opera_kernels as ok
from bench.peers.scoring import Model
from tests.tiny import tiny_model, tiny_tokenizer

DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}

_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
_SHAPES = {
    "toy": ("qwen3", 2, 32, 48, 4, 2, 16, 416),
    "smol": ("llama", 30, 576, 1536, 9, 3, 64, 49_152),  # SmolLM2-135M
    # A sixth of its layers and of its vocabulary, so that the head keeps its share of the work.
    "smol_sixth": ("llama", 5, 576, 1536, 9, 3, 64, 8_192),
    "qwen3_0.6b": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151_936),
    "qwen3_8b": ("qwen3", 36, 4096, 12_288, 32, 8, 128, 151_936),
}

# Its few hundred ids are valid in every shape, and it needs no download.
small_tokenizer = functools.cache(tiny_tokenizer)


@functools.lru_cache(maxsize=1)
def random_model(shape: str, device: str) -> Model:
    model_type, *sizes = _SHAPES[shape]
    with torch.device(device):
        model = tiny_model(
            model_type,
            attn_implementation="sdpa",
            dtype=DTYPES[device],
            initializer_range=0.2 if shape == "toy" else 0.02,
            max_position_embeddings=32_768,
            tie_word_embeddings=shape != "qwen3_8b",
            **dict(zip(_FIELDS, sizes, strict=True)),
        )
    return _warmed(model)


@functools.lru_cache(maxsize=1)
def pretrained(name: str, device: str) -> tuple[Model, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[device], attn_implementation="sdpa")
    return _warmed(model.to(device)), AutoTokenizer.from_pretrained(name)


def saved(shape: str, device: str, root: Path) -> Path:
    """A folder under `root` from which a command can load a random model."""
    folder = root / f"{shape}-{device}"
    if not folder.exists():
        random_model(shape, device).save_pretrained(folder)
        small_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def _warmed(model: Model) -> Model:
    """Pay for lazy imports and first touches here, for us and the peers alike, since some cases run only once."""
    ids = list(range(4, 68))
    model(torch.tensor([ids], device=model.device))
    ok.ref_logprob(model, [ids[:32], ids], ids)
    return model
