"""The method worked out apart from the library: string searches, the tokenizer's offsets and plain forward passes."""

import math
import re

import torch

from tests.tiny import plain_logprobs

# Model-written sample texts.
PROMPT, REFERENCE = "Add 5 and 7.", "The answer is 12."
TRACES = [
    "<think>\nFirst, add.\n\nWait, it is wrong.\n\nCarry 1.\n\nHmm, let me think.\n\nBut 12.\n</think>\n\nIt is 12.",
    "<think>\nHowever you count.\n \nA button.\n\n\n等等，让我想想。\n\nwait\n</think>\n\n答案是十二。\n\n",
    "No opening tag.\n\nBut why?\n\nDone.</think>Twelve",
    "<think>\n\n</think>\n\nThe answer is 12.",
]


def long_trace(steps, seed=0):
    body = "\n\n".join(f"{'Wait' if (i + seed) % 4 else 'Then'}, {(i * 37 + seed) % 101}." for i in range(steps))
    return f"<think>\n{body}\n</think>\n\nIt is {seed}."


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def prompt_ids(tokenizer, prompt=PROMPT):
    return ids(tokenizer, f"<s><|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")


def contexts(tokenizer, completion, prompt=PROMPT):
    """The steps' texts, contexts 0 to n, and the context through the answer."""
    encoding = tokenizer(completion, add_special_tokens=False, return_offsets_mapping=True)
    tokens = list(zip(encoding["input_ids"], encoding["offset_mapping"], strict=True))
    close = completion.index("</think>") if "</think>" in completion else len(completion)
    position = completion.index("<think>") + 7 if "<think>" in completion else 0
    steps, edges, fresh = [], [], True
    for line in completion[position:close].split("\n"):
        if line.strip() and fresh:
            steps.append(line)
            edges.append(position + len(line) - len(line.lstrip()))
        elif line.strip():
            steps[-1] += "\n" + line
        position, fresh = position + len(line) + 1, not line.strip()
    head = prompt_ids(tokenizer, prompt)
    cut = [head + [token for token, (_, end) in tokens if end <= edge] for edge in [*edges, close]]
    whole = head + [token for token, (start, _) in tokens if start < len(completion.rstrip())]
    return [step.strip() for step in steps], cut, whole


@torch.no_grad()
def logprob(model, context, reference):
    return plain_logprobs(model, context, reference).double().sum().item()


def has_keyword(step):
    return bool({"wait", "but", "hmm", "however"} & set(re.findall("[a-z]+", step.lower()))) or "等等" in step


def curve(model, tokenizer, completion, reference=REFERENCE, bridge="", prompt=PROMPT):
    _, cut, _ = contexts(tokenizer, completion, prompt)
    return [logprob(model, context + ids(tokenizer, bridge), ids(tokenizer, reference)) for context in cut]


def opera(model, tokenizer, completions, *, tau=2, weights=(0.7, 0.3), min_gain=0, bridge="", keyword=has_keyword):
    """(reward, productive steps, igrp, hybrid log-probability) for each member of a group of finished completions."""
    counts, hybrids = [], []
    for completion in completions:
        steps, _, whole = contexts(tokenizer, completion)
        logps = curve(model, tokenizer, completion, bridge=bridge)
        counts.append(sum(keyword(step) and logps[j + 1] - logps[j] > min_gain for j, step in enumerate(steps)))
        hybrids.append(logprob(model, whole, ids(tokenizer, REFERENCE)))
    igrps = [sum(other < own for other in hybrids) / (len(hybrids) - 1) if hybrids[1:] else 1 for own in hybrids]
    return [
        (weights[0] * math.tanh(count / tau) + weights[1] * igrp, count, igrp, hybrid)
        for count, igrp, hybrid in zip(counts, igrps, hybrids, strict=True)
    ]


def target_logprobs(model, tokenizer, completion, bridge="</think>\n\n", terminator="<|im_end|>", reference=REFERENCE):
    _, cut, _ = contexts(tokenizer, completion)
    target = ids(tokenizer, reference) + ids(tokenizer, terminator)
    return plain_logprobs(model, cut[-1] + ids(tokenizer, bridge), target).double()


def group(completions, reference=REFERENCE):
    """The prompts, completions and references of one group."""
    return [PROMPT] * len(completions), completions, [reference] * len(completions)


def count_tokens(model):
    """A list that gains the length of each forward pass."""
    passes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    return passes
