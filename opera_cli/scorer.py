"""The model, tokenizer and reward that a command's settings name, applied to rows."""

import gc
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from opera_cli.models import fingerprint, load_model, load_tokenizer
from opera_cli.rows import Row, digest
from opera_cli.settings import Settings
from opera_cli.spool import Spool
from opera_cli.terminal import UserError, say
from opera_kernels import rewards, scoring

MIN_TOKENS = 64  # Below this budget, memory goes to the weights and the trace's keys, not to the pass.


class Scorer:
    def __init__(self, settings: Settings, spool: Spool, *, needs_model: bool = False) -> None:
        """Check all that can be checked without the model, then load it if the rows or the caller need it."""
        self.reward = parse_reward(settings.reward, settings.options or ())
        self.prompting: dict[str, Any] = {
            "system_prompt": settings.system_prompt,
            "chat_template_kwargs": _parse_object(settings.chat_template_kwargs),
        }
        self.max_tokens = settings.max_tokens
        trust = settings.trust_remote_code
        self.tokenizer = load_tokenizer(settings.model, trust_remote_code=trust)
        self._check_prompts(spool.leaders())
        self.model: Any = None
        if needs_model or any(map(self.reward.needs_model, spool.task_types())):
            self.model = load_model(
                settings.model, device=settings.device, dtype=settings.dtype, trust_remote_code=trust
            )

    @property
    def batch_size(self) -> int:
        """Characters in one call: enough to fill several passes, few enough that a kill loses seconds."""
        return 16_000 if self.model is None or self.model.device.type == "cpu" else 256_000

    def identity(self) -> dict[str, str]:
        """Digests of what the results depend on, apart from the rows."""
        return {
            "model or dtype": fingerprint(self.model, self.tokenizer),
            "kind of device": digest(self.batch_size),
            "reward or option": digest(self.reward.name, asdict(self.reward), self.prompting),
        }

    def apply[T](self, function: Callable[..., T], rows: list[Row], show: Callable[[float], object]) -> T:
        """Call `function`, which takes the arguments of `rewards.score`, with a smaller budget if memory runs out.

        After each forward pass, `show` gets the share of the call that is done.
        """
        while True:
            try:
                return function(
                    self.model,
                    self.tokenizer,
                    [row.prompt for row in rows],
                    [row.completion for row in rows],
                    [row.reference for row in rows],
                    reward=self.reward,
                    groups=[row.group for row in rows],
                    task_types=[row.task_type for row in rows],
                    max_tokens=self.max_tokens,
                    progress=lambda done, total: show(done / max(total, 1)),
                    **self.prompting,
                )
            except rewards.SampleError as error:
                raise UserError(f"{rows[error.index].where}: {error.cause}") from error
            except FloatingPointError as error:
                raise UserError(f"in the batch that starts at {rows[0].where}: {error}") from error
            except torch.OutOfMemoryError:
                pass  # The exception holds the failed pass's tensors until this block ends.
            self._halve_budget(max(rows, key=lambda row: row.size))

    def warn_if_flat(self, flat: int, groups: int) -> None:
        if message := rewards.flat_warning(self.reward, flat, groups):
            say(f"warning: {message}", "yellow")

    def _halve_budget(self, longest: Row) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        budget = self.max_tokens or scoring.default_max_tokens(self.model)
        if budget <= MIN_TOKENS:
            raise UserError(f"{longest.where}: out of memory even with {budget} tokens in a pass")
        self.max_tokens = max(budget // 2, MIN_TOKENS)
        say(f"Out of memory; going on with --max-tokens {self.max_tokens}.")

    def _check_prompts(self, rows: Iterable[Row]) -> None:
        """A chat template may refuse messages, and that should not come out hours into a job."""
        for row in rows:
            if row.number == 1 or not isinstance(row.prompt, str):
                try:
                    rewards.encode_prompt(self.tokenizer, row.prompt, **self.prompting)
                except (ValueError, TypeError) as error:
                    raise UserError(f"{row.where}: {error}") from error


def parse_reward(name: str, pairs: Iterable[str]) -> rewards.Reward:
    """The reward `name` with options given as NAME=VALUE."""
    try:
        defaults = asdict(rewards.get(name))  # They tell which options are text.
        options = {}
        for pair in pairs:
            option, equals, text = pair.partition("=")
            if not equals:
                raise ValueError(f"--option expected NAME=VALUE, got {pair!r}")
            option = option.strip().replace("-", "_")
            options[option] = _parse_value(text, defaults.get(option))
        return rewards.get(name, **options)
    except (ValueError, TypeError) as error:
        raise UserError(str(error)) from error


def _parse_value(text: str, default: Any) -> Any:
    """JSON, except that a text option needs no quotation marks and a list of words no brackets."""
    if isinstance(default, str) and not text.startswith('"'):
        return text
    if isinstance(default, tuple) and not text.startswith("["):
        return [word.strip() for word in text.split(",")]
    with suppress(ValueError):
        return json.loads(text.lower() if isinstance(default, bool) else text)
    with suppress(ValueError):
        return float(text)  # .5
    return text


def _parse_object(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise UserError(f"--chat-template-kwargs expected a JSON object, got {text!r}")
