"""Synthesis, on a model whose next token depends on the last one alone, so that its traces can be worked out."""

import pytest
import torch

from opera_cli.terminal import UserError
from tests.tiny import plain_logprobs, tiny_model
from tests.trainer.support import make_config, read_rows, write_rows
from trainer import synth
from trainer.config import SynthConfig
from trainer.synth import Paragraph, synthesize

WORDS = [
    "<end>",
    "?",
    "<think>",
    "\n",
    "</think>",
    "\n\n",
    "The ",
    "but",
    "ton",
    ". ",
    "Wait",
    ",",
    " yes",
    " no",
    "Done",
]
WORDS += [".\n\n"]
NEXT = {
    "\n": {"The ": 1},
    "The ": {"but": 1},
    "but": {"ton": 1},
    "ton": {". ": 1},
    ". ": {"Wait": 1},
    "Wait": {",": 1},
    ",": {" yes": 0.55, " no": 0.45},
    " yes": {".\n\n": 1},
    " no": {".\n\n": 1},
    ".\n\n": {"The ": 1},
    "</think>": {"\n\n": 1},
    "\n\n": {"Done": 1},
    "Done": {"<end>": 1},
}
ROWS = [{"prompt": "?" * count, "reference": "Done"} for count in range(1, 6)]


def chain_model(folder, table=NEXT):
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    size = len(WORDS)
    model = tiny_model(vocab_size=size, eos_token_id=0, pad_token_id=None, rms_norm_eps=0.0).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size, 32))
    model.lm_head.weight.fill_(-30)
    for (word, following), chance in {(w, f): p for w in table for f, p in table[w].items()}.items():
        model.lm_head.weight[WORDS.index(following), WORDS.index(word)] = torch.tensor(chance).log() / 32**0.5
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(WORDS)}, [], unk_token="?"))
    core.add_tokens(WORDS[1:])
    core.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(folder)
    model.save_pretrained(folder)
    return model


def traces(tmp_path, table=NEXT, **settings):
    chain_model(tmp_path / "model", table)
    config = make_config(tmp_path / "model", tmp_path, SynthConfig, ROWS, **{"max_new_tokens": 60} | settings)
    synthesize(config)
    return config, read_rows(tmp_path / "run" / "traces.jsonl")


def test_it_brakes_at_whole_keywords_keeps_the_likeliest_branch_and_then_answers(tmp_path):
    _, rows = traces(tmp_path, branches=16, max_reflections=3)
    completion = "<think>\n" + "The button. Wait, yes.\n\n" * 3 + "</think>\n\nDone"
    fixed = {"completion": completion, "reflections": 3, "truncated": False}
    assert rows == [{"row": number, **row, **fixed} for number, row in enumerate(ROWS, 1)]


def test_branches_start_at_the_keyword_and_are_ranked_at_temperature_one(tmp_path, monkeypatch):
    branches, sample = [], synth.sample

    def record(model, drafts, **options):
        sample(model, drafts, **options)
        branches.extend(draft for draft in drafts if isinstance(draft, Paragraph))

    monkeypatch.setattr(synth, "sample", record)
    traces(tmp_path, max_reflections=1)
    model = chain_model(tmp_path / "again")
    assert len(branches) == 4 * len(ROWS) and len({tuple(branch.ids) for branch in branches}) == 2
    for branch in branches:
        assert (WORDS[branch.context[-1]], WORDS[branch.ids[-1]]) == ("Wait", ".\n\n")
        assert branch.logprob == pytest.approx(plain_logprobs(model, branch.context, branch.ids).sum().item(), abs=1e-5)


@pytest.mark.parametrize(
    "change, settings, reasoning",
    [
        ({}, {"reasoning_budget": 5}, "The button"),
        ({"ton": {"</think>": 1}}, {}, "The button"),
        ({"ton": {"<end>": 1}}, {}, "The button"),
        ({",": {"</think>": 1}}, {}, "The button. Wait,"),
        ({}, {"reward_options": {"keywords": ["the"]}, "max_reflections": 1, "top_k": 1},
         "The button. Wait, yes.\n\n"),
    ],
)  # fmt: skip
def test_the_reasoning_is_closed_once_however_it_ends(tmp_path, change, settings, reasoning):
    _, rows = traces(tmp_path, NEXT | change, **settings)
    assert {row["completion"] for row in rows} == {f"<think>\n{reasoning}</think>\n\nDone"}


def test_traces_without_an_answer_are_dropped_and_counted(tmp_path):
    with pytest.raises(UserError, match=r"no trace was written \(5 had no answer"):
        traces(tmp_path, NEXT | {"\n\n": {"<end>": 1}})


def test_it_resumes_from_a_file_cut_anywhere(tmp_path):
    config, rows = traces(tmp_path, branches=1, sample_batch=2, max_reflections=4)
    assert len({row["completion"] for row in rows}) > 1
    path = tmp_path / "run" / "traces.jsonl"
    whole = path.read_bytes()
    ends = [0, *(index + 1 for index, byte in enumerate(whole) if byte == ord("\n"))]
    for size in [0, ends[1], ends[3] - 9, ends[-1]]:
        path.write_bytes(whole[:size])
        synthesize(config, resume=True)
        assert path.read_bytes() == whole
    write_rows(tmp_path / "data.jsonl", ROWS[::-1])
    with pytest.raises(UserError, match="its data has changed"):
        synthesize(config, resume=True)
