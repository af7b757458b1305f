"""Doctored completions that a reward ought to rank below the real ones."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Variant:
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
    others = _other_reasoning(plan.samples)
    found = []
    for index, sample in real.items():
        for probe, text in _doctored(sample, others.get(sample.prompt.tobytes()), plan.reward.needs_answer).items():
            fake = sample.encoder.sample(sample.prompt, text, sample.reference, sample.task_type)
            if (branches := plan.branches_of(fake)) is not None:
                found.append(Variant(probe, index, fake, branches))
    return found


def _other_reasoning(samples: list[Sample]) -> dict[bytes, str]:
    """For each prompt, reasoning written for the next one, so that no one trace stands in for all the others."""
    own = {sample.prompt.tobytes(): sample.reasoning.strip() for sample in samples if sample.closed and sample.steps}
    texts = list(own.values())
    return dict(zip(own, texts[1:] + texts[:1], strict=True)) if len(own) > 1 else {}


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
