"""Load a Hugging Face model and tokenizer by name or from a folder, and tell one model from another."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opera_cli.rows import digest
from opera_cli.terminal import UserError, console

DTYPES = ("float32", "bfloat16", "float16")


def load_tokenizer(name: str, *, trust_remote_code: bool = False) -> Any:
    with _loading(name):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # For a folder without tokenizer files, transformers builds one that turns every text into nothing.
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):
        raise UserError(f"cannot load the model {name!r}: it has no tokenizer files")
    return tokenizer


def load_model(name: str, *, device: Any = None, dtype: Any = None, trust_remote_code: bool = False) -> Any:
    """The model in eval mode: by default on this process's GPU in bfloat16, or else on the CPU in float32."""
    import torch

    device = pick_device(device)
    if isinstance(dtype, str) and dtype not in DTYPES:
        raise UserError(f"expected a dtype among {', '.join(DTYPES)}; got {dtype!r}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with _loading(name):
        from transformers import AutoModelForCausalLM

        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype or default_dtype(device),
            device_map=None if device.type == "cpu" else device,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    # transformers fills missing weights with random numbers, and the scores would look like any others.
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"cannot load the model {name!r}: it lacks {len(missing)} weight(s), such as {missing[0]}")
    return model.eval()


def default_dtype(device: Any) -> str:
    return "bfloat16" if device.type == "cuda" else "float32"


def pick_device(name: Any = None) -> Any:
    """The device of this name. A GPU without a number is the one that the launcher gave this process."""
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"cannot use the device {str(name or 'cuda')!r}: {str(error).splitlines()[0]}") from error
    return device


def fingerprint(model: Any, tokenizer: Any) -> str:
    """A digest of the weights, configuration and tokenizer: one name can stand for new weights tomorrow."""
    import torch

    texts = digest(tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.chat_template)
    if model is None:
        return texts
    integers = {kind.itemsize: kind for kind in (torch.int8, torch.int16, torch.int32, torch.int64)}
    bits = (weight.detach().view(integers[weight.element_size()]) for weight in model.parameters())
    # Integer sums wrap around, so they need no wider copy and come out the same in any order.
    sums = [digest(weight.sum(-1, dtype=weight.dtype).tolist()) for weight in bits]
    config = {key: value for key, value in model.config.to_diff_dict().items() if key != "transformers_version"}
    return digest(texts, sums, config)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    if not console.is_terminal:  # A download's bars are of use on a screen, and litter a log.
        logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # The hub, safetensors, tokenizers and each model type raise classes of their own.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if "trust_remote_code" in str(error):
            cause = "it needs its own code, which runs only with --trust-remote-code"
        elif Path(name).is_dir() and not Path(name, "config.json").exists():
            cause = f"the folder has no config.json ({cause.rstrip(': ')})"
        elif isinstance(error, OSError) and not Path(name).is_dir():
            cause = f"no folder has that name, and the Hugging Face Hub gave: {cause}"
        raise UserError(f"cannot load the model {name!r}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
