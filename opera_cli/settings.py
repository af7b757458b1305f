"""The arguments that `score`, `explain` and `audit` share."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from opera_cli.models import DTYPES
from opera_cli.rows import COLUMNS, Row, parse_map, read_rows


def _option(panel: str, flag: str, metavar: str | None, help: str, **more: Any) -> Any:
    return Option(flag, metavar=metavar, help=help, rich_help_panel=panel, **more)


# Spelled out because the rewards import torch, which --help cannot wait for. A test keeps them complete.
REWARD_HELP = "opera, logprob, avg_logprob, probability, avg_prob, geo_prob, jepo, verifier, or your own module:Class."
OPTION_HELP = (
    "An option of the reward, such as tau=3; repeatable. Every reward: format, open_tag, close_tag, min_length, "
    "length_penalty. opera: tau, reflection_weight, igrp_weight, min_gain, bridge, keywords, tolerance, "
    "min_answer_ratio. opera and verifier: exact, timeout."
)
FILE_HELP = "Rows with a prompt, completion and reference: JSON Lines, JSON, CSV, TSV or Parquet; - for standard input."
MAP_HELP = f"Read a field from another column, such as reference=answer; repeatable. Fields: {', '.join(COLUMNS)}."


@dataclass(frozen=True)
class Settings:
    file: Annotated[Path, Argument(metavar="FILE", help=FILE_HELP)]
    model: Annotated[str, _option("Model", "--model", "NAME", "A Hugging Face model's name, or its folder.")]
    device: Annotated[str | None, _option("Model", "--device", "NAME", "Default: the GPU if there is one.")] = None
    dtype: Annotated[
        str | None,
        _option("Model", "--dtype", "NAME", f"{', '.join(DTYPES)}. Default: bfloat16 on a GPU, else float32."),
    ] = None
    max_tokens: Annotated[
        int | None,
        _option("Model", "--max-tokens", "N", "Tokens in one forward pass. Default: what suits the device.", min=1),
    ] = None
    trust_remote_code: Annotated[
        bool, _option("Model", "--trust-remote-code", None, "Let the model run code of its own.")
    ] = False
    reward: Annotated[str, _option("Reward", "--reward", "NAME", REWARD_HELP)] = "opera"
    options: Annotated[list[str] | None, _option("Reward", "--option", "NAME=VALUE", OPTION_HELP)] = None
    mapping: Annotated[list[str] | None, _option("Input", "--map", "FIELD=COLUMN", MAP_HELP)] = None
    system_prompt: Annotated[
        str | None, _option("Input", "--system-prompt", "TEXT", "The system prompt that the traces were sampled with.")
    ] = None
    chat_template_kwargs: Annotated[
        str | None, _option("Input", "--chat-template-kwargs", "JSON", "Variables for the chat template, as an object.")
    ] = None

    def rows(self) -> Iterator[Row]:
        return read_rows(self.file, mapping=parse_map(self.mapping or ()))
