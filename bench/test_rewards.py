"""Rewards from text, tokenising included. The OPERA peers also form the ablation: each adds one idea to the last."""

import itertools
from dataclasses import replace
from functools import partial

import torch

from bench.cases import Case, Peer, Target, compare, ours
from bench.models import pretrained, random_model, small_tokenizer
from bench.peers import heads, scoring
from bench.peers import rewards as peers
from bench.peers.layout import Row, lay_out
from bench.traces import SIZES, read, sample, synthetic, token_ratio
from opera_kernels import rewards


def our_opera(model, tokenizer, rows, **options):
    scores = rewards.score(model, tokenizer, *zip(*rows, strict=True), reward=rewards.get("opera", **options))
    return [score.reward for score in scores], [score.hybrid_logprob for score in scores]


def our_score(model, tokenizer, rows, reward):
    scores = rewards.score(model, tokenizer, *zip(*rows, strict=True), reward=reward)
    return torch.tensor([score.reward for score in scores], dtype=torch.float64)


def our_likelihood(model, tokenizer, rows, reward):
    return rewards.likelihood(model, tokenizer, *zip(*rows, strict=True), reward=reward)


def our_adapter(model, tokenizer, rows, reward):
    from opera_kernels.integrations.trl import reward_function

    values = reward_function(model, tokenizer, reward=reward)(
        prompts=[[{"role": "user", "content": row.prompt}] for row in rows],
        completion_ids=tokenizer([row.completion for row in rows], add_special_tokens=False).input_ids,
        reference=[row.reference for row in rows],
    )
    return torch.tensor(values, dtype=torch.float64)


def synthetic_inputs(case, device):
    tokenizer = small_tokenizer()
    counts = {name: case.sizes[name] for name in ("groups", "members") if name in case.sizes}
    return random_model(case.model, device), tokenizer, synthetic(tokenizer, SIZES[case.trace], **counts)


def real_inputs(case, device, option):
    path = next(path for path in option.traces if path.stem == case.traces)
    return *pretrained(option.traces_model, device), read(path)


def measure_opera(measure, benchmark, model, tokenizer, rows):
    traces = [lay_out(tokenizer, row) for row in rows]
    lengths = torch.tensor([len(trace.reference) for trace in traces])
    benchmark.extra_info["token_ratio"] = token_ratio(traces)
    benchmark.extra_info["flops"] = scoring.flops(model, [trace.tree(needed_only=True) for trace in traces])

    @torch.no_grad()
    def run(opera):
        reward, hybrid = map(torch.tensor, opera(model, tokenizer, rows))
        # In bf16, rounding flips the sign of a small gain, and with it the reward.
        return {"logprobs": hybrid / lengths} | ({"reward": reward} if model.dtype == torch.float32 else {})

    measure(run)


NEEDED_CUTS = Peer("kv_loop_needed", partial(peers.opera, scorer=scoring.kv_loop, needed_only=True), needs=heads.TRL)
OPERA = [
    Peer("authors", partial(peers.opera, scorer=scoring.separate_passes), slow=True),
    Peer("kv_loop", partial(peers.opera, scorer=scoring.kv_loop), needs=heads.TRL, slow=True),
    NEEDED_CUTS,
    Peer("kv_loop_needed_tuned", scoring.tuned(NEEDED_CUTS.function), needs=heads.TRL),
    Peer("flex_tree", partial(peers.opera, scorer=scoring.flex_tree), needs=heads.TRL, compiles=True),
    ours(our_opera),
]
Sixth = partial(Case, model="smol_sixth", once=True, without=("flex_tree",))
ON_GPU = (Target(("authors",), 10, 20), Target(("kv_loop", "flex_tree"), 1.7, 3))


@compare(
    OPERA,
    smoke=[Case(model="toy", trace="toy", groups=2, members=3)],
    default=[Sixth(trace="2_steps")],
    full=[
        *(Sixth(trace=trace) for trace in ("writing", "puzzles", "reference_3", "reference_2000")),
        Sixth(trace="short", members=32, without=("authors", "flex_tree")),
        Sixth(trace="200_steps", without=("authors", "flex_tree")),
    ],
    gpu=[Case(*ON_GPU, model=model, trace="paper") for model in ("qwen3_0.6b", "qwen3_8b")],
)
def test_opera(measure, case, device, benchmark):
    measure_opera(measure, benchmark, *synthetic_inputs(case, device))


@compare(OPERA, traces=[Case(Target(("authors",), 3, 6), without=("flex_tree",))])
def test_opera_on_real_traces(measure, case, device, benchmark, pytestconfig):
    option = pytestconfig.option
    model, tokenizer, rows = real_inputs(case, device, option)
    positions = model.config.max_position_embeddings
    drawn, whole_ratio = sample(tokenizer, rows, tokens=option.sample_tokens, positions=positions, seed=option.seed)
    benchmark.extra_info |= {"file_token_ratio": whole_ratio, "model": option.traces_model.split("/")[-1]}
    measure_opera(measure, benchmark, model, tokenizer, drawn)


@compare([Peer("ours_exact", our_opera, "variant"), ours(partial(our_opera, tolerance=1e-3))], long_traces=[Case()])
def test_opera_with_tolerance(measure, case, device, pytestconfig):
    """On the trace with the most keyword steps among those whose tree fits in a sample's tokens."""
    model, tokenizer, rows = real_inputs(case, device, pytestconfig.option)
    traces = {row: lay_out(tokenizer, row) for row in rows}
    fitting = [
        row
        for row, trace in traces.items()
        if trace.positions <= model.config.max_position_embeddings
        and trace.tree(needed_only=True).tokens <= pytestconfig.option.sample_tokens
    ]
    row = max(fitting, key=lambda row: len(traces[row].keyword_steps))
    measure(lambda opera: {"reward": torch.tensor(opera(model, tokenizer, [row])[0])}, check=within_tolerance)


def within_tolerance(actual, expected, dtype):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@compare(
    [replace(NEEDED_CUTS, slow=True), ours(our_opera)],
    smoke=[Case(model="toy", trace="toy", groups=groups) for groups in (1, 10)],
    default=[
        *(Sixth(trace=trace, groups=1) for trace in ("usual", "10x_length", "10x_steps")),
        Sixth(trace="usual", groups=10),
    ],
    gpu=[
        *(Case(model="qwen3_0.6b", trace=trace, groups=4) for trace in ("usual", "10x_length", "10x_steps")),
        Case(model="qwen3_0.6b", trace="usual", groups=40),
    ],
)
def test_opera_scaling(measure, case, device, benchmark):
    """The first case is the base, and each other one has ten times its length, steps or rows."""
    measure_opera(measure, benchmark, *synthetic_inputs(case, device))


def as_logprobs(values, case):
    """Rewards on the scale of one token's log-probability, where the accuracy bound applies."""
    values = values.detach().double().cpu()
    logs = values.log() if case.reward in ("probability", "avg_prob", "geo_prob") else values
    return {
        "logprobs": logs / (SIZES[case.trace].reference if case.reward in ("logprob", "probability", "jepo") else 1)
    }


PADDED = Peer("padded", peers.padded_likelihood, needs=heads.TRL)


@compare(
    [PADDED, ours(our_score)],
    smoke=[Case(reward=name, model="toy", trace="toy", members=3) for name in peers.LIKELIHOODS],
    default=[Sixth(reward=name, trace="short", members=4) for name in peers.LIKELIHOODS],
    full=[Sixth(reward="logprob", trace="short", members=1), Sixth(reward="jepo", trace="short", members=32)],
    gpu=[Case(reward=name, model="qwen3_0.6b", trace="short", members=32) for name in peers.LIKELIHOODS],
)
def test_score(measure, case, device):
    inputs = synthetic_inputs(case, device)
    measure(torch.no_grad()(lambda score: as_logprobs(score(*inputs, case.reward), case)))


@compare(
    [PADDED, ours(our_adapter)],
    smoke=[Case(reward="logprob", model="toy", trace="toy", members=3)],
    default=[Sixth(reward="logprob", trace="short", members=4)],
    gpu=[Case(reward="logprob", model="qwen3_0.6b", trace="short", members=32)],
)
def test_trl_reward_function(measure, case, device):
    test_score(measure, case, device)


@compare(
    [PADDED, ours(our_likelihood)],
    smoke=[Case(reward="logprob", model="toy", trace="toy", members=3)],
    default=[Sixth(reward="logprob", trace="short", members=4)],
    gpu=[Case(reward="logprob", model="qwen3_0.6b", trace="short", members=32)],
)
def test_likelihood_with_backward(measure, case, device):
    model, tokenizer, rows = synthetic_inputs(case, device)
    weights = dict(model.named_parameters())

    def run(likelihood):
        values = likelihood(model, tokenizer, rows, case.reward)
        grads = torch.autograd.grad(values.sum(), list(weights.values()))
        return as_logprobs(values, case) | dict(zip(weights, grads, strict=True))

    measure(run)


@compare(
    [Peer("math_verify", peers.math_verify), ours(partial(our_score, reward="verifier"))],
    smoke=[Case(rows=2)],
    default=[Case(rows=64)],
)
def test_verifier(measure, case):
    unseen = itertools.count(1)

    def run(verify):
        # math-verify caches what it parses, so each round gets new numbers. Every other answer is right.
        numbers = list(itertools.islice(unseen, case.rows))
        answers = [rf"<think>Halve it.</think>So $\boxed{{\frac{{{2 * n + n % 2}}}{{4}}}}$." for n in numbers]
        rows = [Row("Halve it.", answer, rf"\frac{{{n}}}{{2}}") for n, answer in zip(numbers, answers, strict=True)]
        return {"reward": torch.as_tensor(verify(None, small_tokenizer(), rows))}

    measure(run)
