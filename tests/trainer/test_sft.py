import copy

import pytest
import torch

from opera_cli.terminal import UserError
from tests.tiny import CHAT_TEMPLATE, plain_logprobs, tiny_model
from tests.trainer.support import gradients, make_config
from trainer.config import SftConfig
from trainer.sft import SftTrainer

ROW = {"prompt": "Add.", "completion": "<think>\nWait.\n</think>\n\nIt is 13.", "reference": "12"}
PROMPT = "<s><|im_start|>user\nAdd.<|im_end|>\n<|im_start|>assistant\n"


def texts(model_dir, tmp_path, row, **settings):
    trainer = SftTrainer(make_config(model_dir, tmp_path, SftConfig, [row], **settings))
    return tuple(map(trainer.task.decode, trainer.pairs[0]))


@pytest.mark.parametrize(
    "change, settings, context, target",
    [
        ({}, {}, "", "<think>\nWait.\n</think>\n\nIt is 13.<|im_end|>"),
        ({"truncated": True}, {}, "", "<think>\nWait.\n</think>\n\nIt is 13."),
        ({"completion": "Wait.</think>Yes<|im_end|>"}, {}, "", "<think>\nWait.</think>Yes<|im_end|>"),
        ({"truncated": "TRUE"}, {}, "", "<think>\nWait.\n</think>\n\nIt is 13."),
        ({"completion": "<think>\nWait"}, {}, "", "<think>\nWait"),
        ({"completion": "Yes"}, {}, "", "Yes<|im_end|>"),
        ({"completion": "Yes<|im_end|>\n<|im_end|><pad><pad>"}, {}, "", "Yes<|im_end|>"),
        ({"completion": "Yes<|im_start|>"}, {}, "", "Yes<|im_end|>"),
        ({"completion": "Yes<pad>", "truncated": True}, {}, "", "Yes"),
        ({"completion": ""}, {"form": "warm_start"}, "</think>\n\n", "12<|im_end|>"),
        ({"completion": None}, {}, "", "<think>\n</think>\n\n12<|im_end|>"),
        ({}, {"form": "reference"}, "", "<think>\n</think>\n\n12<|im_end|>"),
        ({}, {"form": "warm_start"}, "<think>\nWait.\n</think>\n\n", "12<|im_end|>"),
        ({}, {"form": "warm_start", "reward_options": {"format": "answer"}},
         "<think>\nWait.\n</think><answer>", "12</answer><|im_end|>"),
    ],
)  # fmt: skip
def test_each_form_puts_its_loss_on_the_right_text(model_dir, tmp_path, change, settings, context, target):
    assert texts(model_dir, tmp_path, ROW | change, **settings) == (PROMPT + context, target)


@pytest.mark.parametrize("form, target", [("traces", "Wait.\n</think>\n\nIt is 13."), ("reference", "</think>\n\n12")])
def test_a_tag_that_the_template_opens_is_not_learned_again(tokenizer, tmp_path, form, target):
    prefilling = copy.deepcopy(tokenizer)
    prefilling.chat_template = CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    prefilling.save_pretrained(tmp_path / "model")
    tiny_model().save_pretrained(tmp_path / "model")
    assert texts(tmp_path / "model", tmp_path, ROW, form=form) == (PROMPT + "<think>\n", target + "<|im_end|>")
    assert texts(tmp_path / "model", tmp_path, ROW | {"completion": "First, add"})[1] == "First, add"


def test_the_loss_is_the_mean_over_the_steps_target_tokens(model, model_dir, tmp_path):
    rows = [ROW, {"prompt": "A story.", "completion": "<think></think>No"}]
    trainer = SftTrainer(make_config(model_dir, tmp_path, SftConfig, rows, micro_batch_tokens=1, max_grad_norm=1e9))
    loss = -torch.cat([plain_logprobs(model, *pair) for pair in trainer.pairs]).mean()
    loss.backward()
    metrics, found = gradients(trainer)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(found, {name: p.grad for name, p in model.named_parameters()}, check_device=False)


@pytest.mark.parametrize(
    "completion, message",
    [(None, "the traces form of sft needs a completion"), ([5, 999], r"expected token ids below \d+, got 999")],
)
def test_a_row_without_a_usable_trace_among_traces_is_refused(model_dir, tmp_path, completion, message):
    with pytest.raises(UserError, match=f"row 1: {message}"):
        SftTrainer(make_config(model_dir, tmp_path, SftConfig, [ROW | {"completion": completion}, ROW]))
