"""Every setting of every command, declared once: these fields are the YAML keys and the flags.

Only the standard library loads with this module, so that `--help` is quick and needs no extra.
"""

# ruff: noqa: RUF009  (`setting` returns a field)

from dataclasses import MISSING, dataclass, field
from typing import Any, ClassVar, Literal


def setting(description: str, default: Any = MISSING, **bounds: float) -> Any:
    """A field with its help text and pydantic's bounds (`gt`, `le` and so on). A callable default is a factory."""
    metadata = {"description": description, **bounds}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Config:
    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}
    command: ClassVar[str]

    model: str = setting("A Hugging Face model's name or folder.")
    data: str = setting("The file of rows.")
    out: str = setting("The folder for this run.")
    map: list[str] = setting("FIELD=COLUMN, for a column with another name; repeatable.", list)
    seed: int = setting("Decides the order of the data and every sample.", 0, ge=0, lt=2**32)
    dtype: Literal["float32", "bfloat16"] | None = setting("Compute dtype; bfloat16 on a GPU, else float32.", None)
    trust_remote_code: bool = setting("Let the model run its own code.", False)
    system_prompt: str | None = setting("A system message for every prompt.", None)
    chat_template_kwargs: dict[str, Any] = setting("Arguments for the chat template, as JSON.", dict)
    reward: str = setting("The reward's name.", "logprob")
    reward_options: dict[str, Any] = setting("The reward's options as JSON, with format, tags and keywords.", dict)
    max_prompt_tokens: int | None = setting("Skip longer prompts.", None, ge=1)
    max_new_tokens: int = setting("The most tokens in a completion, inserted ones included.", 1024, ge=1)
    prefill: bool = setting("Start each completion with the opening tag.", False)
    reasoning_budget: int | None = setting("Force the closing tag after this many tokens.", None, ge=0)
    sample_batch: int = setting("Sequences that a process samples at once.", 64, ge=1)

    def __post_init__(self) -> None:
        if self.reasoning_budget is not None and self.reasoning_budget >= self.max_new_tokens:
            raise ValueError(
                f"expected reasoning_budget below max_new_tokens ({self.max_new_tokens}), got {self.reasoning_budget}"
            )


@dataclass(frozen=True, kw_only=True)
class SynthConfig(Config):
    """Write cold-start traces, keeping the most likely of several paragraphs at each reflection."""

    command = "synth"

    reward: str = setting("The reward whose tags and keywords apply.", "opera")
    temperature: float = setting("Sampling temperature.", 0.6, ge=0.001)
    top_p: float = setting("Sample from the likeliest tokens that hold this much probability.", 0.95, gt=0, le=1)
    top_k: int = setting("Sample from this many tokens; 0 for all.", 20, ge=0)
    branches: int = setting("Paragraphs tried at each reflection.", 4, ge=1)
    max_reflections: int = setting("Close the reasoning after this many.", 20, ge=1)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Config):
    """Measure success, likelihood and reasoning length."""

    command = "eval"

    eval_samples: int = setting("Traces sampled for each prompt.", 32, ge=1)
    traces: str | None = setting("A file of another model's completions, whose reasoning replaces sampling.", None)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Config):
    steps: int = setting("Training steps.", 100, ge=1)
    prompts_per_step: int = setting("Rows in a step, over all processes.", 8, ge=1)
    learning_rate: float = setting("AdamW's peak rate.", 1e-5, ge=0)
    schedule: Literal["constant", "cosine"] = setting("The rate after warm-up.", "constant")
    warmup_steps: int = setting("Steps over which the rate rises.", 0, ge=0)
    weight_decay: float = setting("AdamW's weight decay.", 0.0, ge=0)
    max_grad_norm: float = setting("Clip the gradient to this norm.", 1.0, gt=0)
    micro_batch_tokens: int = setting("Tokens in one pass with gradients; bounds memory.", 2048, ge=1)
    gradient_checkpointing: bool = setting("Recompute activations, to save memory.", False)
    lora_rank: int = setting("Train LoRA adapters of this rank; 0 trains all weights.", 0, ge=0)
    lora_alpha: int | None = setting("LoRA's alpha; twice the rank if unset.", None, ge=1)
    fsdp: bool = setting("Shard with FSDP2, as `accelerate launch --use_fsdp` also does.", False)
    save_every: int = setting("Steps between checkpoints; 0 for none.", 50, ge=0)
    eval_data: str | None = setting("Held-out rows, evaluated before, during and after training.", None)
    eval_every: int = setting("Steps between evaluations.", 50, ge=1)
    eval_samples: int = setting("Traces sampled for each held-out prompt.", 32, ge=1)


@dataclass(frozen=True, kw_only=True)
class SftConfig(TrainConfig):
    """Fine-tune on whole traces, on references alone, or on references after fixed traces."""

    command = "sft"

    form: Literal["traces", "reference", "warm_start"] | None = setting(
        "What to learn; traces if any row has a completion, else reference.", None
    )


@dataclass(frozen=True, kw_only=True)
class RlConfig(TrainConfig):
    """Train with GRPO or RLOO on OPERA, a likelihood reward or the verifier."""

    command = "rl"

    reward: str = setting("The reward's name.", "opera")
    learning_rate: float = setting("AdamW's peak rate.", 1e-6, ge=0)
    algorithm: Literal["grpo", "rloo"] | None = setting("grpo for the opera reward, else rloo.", None)
    group_size: int = setting("Completions sampled for each prompt.", 8, ge=1)
    temperature: float = setting("Temperature of sampling and of the policy's log-probabilities.", 1.0, ge=0.001)
    kl: float = setting("Weight of the KL to the starting model; 0 keeps no copy of it.", 0.001, ge=0)
    clip: float = setting("GRPO clips the ratio this far from 1.", 0.2, gt=0)
    updates_per_step: int = setting("GRPO's updates on one step's samples.", 1, ge=1)
    mask_truncated: bool = setting("Leave completions that reach max_new_tokens out of the loss.", False)
    samples_every: int = setting("Steps between saved completions; 0 for none.", 10, ge=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective == "rloo" and self.updates_per_step > 1:
            raise ValueError(f"rloo is on-policy: expected updates_per_step 1, got {self.updates_per_step}")

    @property
    def objective(self) -> str:
        return self.algorithm or ("grpo" if self.reward == "opera" else "rloo")


COMMANDS = {kind.command: kind for kind in (RlConfig, SftConfig, SynthConfig, EvalConfig)}
