"""Doctored completions that a reward ought to rank below the real ones."""

from typing import NamedTuple

from opera_kernels.rewards.plan import Plan
from opera_kernels.rewards.samples import Sample
from opera_kernels.rewards.steps import stripped
from opera_kernels.scoring import Branch

FILLER, STUB = "Wait.", "Answer:"
PROBES = {
    "filler": f'Every step replaced by "{FILLER}"',
    "other_reasoning": "Another prompt's reasoning",
    "stub_answer": f'The answer replaced by "{STUB}"',
    "copied_answer": "The reference as the answer",
}


class Variant(NamedTuple):
    probe: str
    index: int  # Of the real sample.
    sample: Sample
    branches: list[Branch]


def variants(plan: Plan) -> list[Variant]:
    """Every probe of every finished completion, where both fit the model."""
    # Among rows that the model scores, those that the verifier scores would only dilute the means.
    runs_model = any(plan.sample_branches)
    real = {
        index: sample
        for index, sample in enumerate(plan.samples)
        if sample.closed and not plan.too_long[index] and bool(plan.sample_branches[index]) == runs_model
    }
    finished = (sample for sample in plan.samples if sample.closed)
    donors = {sample.prompt.tobytes(): sample.reasoning.strip() for sample in finished if sample.steps}
    found = []
    for index, sample in real.items():
        for probe, text in _doctored(sample, _other_reasoning(sample, donors), plan.reward.needs_answer).items():
            fake = sample.encoder.sample(sample.prompt, text, sample.reference, sample.task_type)
            if (branches := plan.branches_of(fake)) is not None:
                found.append(Variant(probe, index, fake, branches))
    return found


def _other_reasoning(sample: Sample, donors: dict[bytes, str]) -> str | None:
    """That of the next prompt, so that no one trace stands in for all the others."""
    prompts, own = list(donors), sample.prompt.tobytes()
    return donors[prompts[(prompts.index(own) + 1) % len(prompts)]] if own in donors and len(donors) > 1 else None


def _doctored(sample: Sample, other_reasoning: str | None, with_answers: bool) -> dict[str, str]:
    text, spans = sample.text, sample.encoder.layout.split(sample.text)
    reasoning = stripped(text, spans.reasoning.start, spans.reasoning.stop)
    answers = with_answers and bool(sample.answer)
    replacements = {
        "filler": (reasoning, "\n\n".join([FILLER] * len(sample.steps))),
        "other_reasoning": (reasoning, other_reasoning),
        "stub_answer": (spans.answer, STUB if answers else None),
        "copied_answer": (spans.answer, sample.reference_text if answers else None),
    }
    return {name: text[: span.start] + new + text[span.stop :] for name, (span, new) in replacements.items() if new}
