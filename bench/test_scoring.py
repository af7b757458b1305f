"""Log-probabilities from a model: at every step of a trace, and for batches with and without a shared prompt."""

from functools import partial
from itertools import pairwise

import torch

import opera_kernels as ok
from bench.cases import Case, Peer, Target, compare, ours
from bench.models import random_model, small_tokenizer
from bench.peers import heads, scoring
from bench.peers.layout import lay_out
from bench.traces import SIZES, synthetic


def split(tree):
    return tree.trunk[: tree.cuts[0]], [tree.trunk[start:end] for start, end in pairwise(tree.cuts)]


def our_steps(model, trees):
    return [torch.stack(ok.step_logprobs(model, *split(tree), tree.reference, reduction="none")) for tree in trees]


def our_cache(model, trees):
    (tree,) = trees
    context, steps = split(tree)
    cache, scores = ok.PrefixCache(model), []
    for ids in (context, *steps):
        cache = cache.fork()
        cache.extend(ids)
        scores.append(cache.score(tree.reference, reduction="none"))
    return [torch.stack(scores)]


def our_batch(model, contexts, references, entropy):
    if entropy:
        yield tuple(map(torch.cat, ok.ref_logprob_and_entropy(model, contexts, references, reduction="none")))
    else:
        yield (torch.cat(ok.ref_logprob(model, contexts, references, reduction="none")),)


def measure_cuts(measure, case, device):
    model, tokenizer = random_model(case.model, device), small_tokenizer()
    (row,) = synthetic(tokenizer, SIZES[case.trace])
    tree = lay_out(tokenizer, row).tree(needed_only=False)
    measure(torch.no_grad()(lambda scorer: {"logprobs": torch.cat([*scorer(model, [tree])])}))


def measure_batch(measure, case, device, entropy):
    """`rows` contexts, each a `shared` prompt and then tokens of its `own`, with a reference each."""
    model = random_model(case.model, device)
    torch.manual_seed(0)
    tokens = partial(torch.randint, 4, model.config.vocab_size)
    prompt = tokens((case.shared,)).tolist()
    contexts = [prompt + own for own in tokens((case.rows, case.own)).tolist()]
    references = tokens((case.rows, case.reference)).tolist()
    upstream_N = torch.randn(case.rows * case.reference).to(device)

    @torch.set_grad_enabled(case.grads == "all")
    def run(score):
        done, batches = 0, []
        for outputs in score(model, contexts, references, entropy):
            if torch.is_grad_enabled():
                torch.autograd.backward(outputs, [upstream_N[done : done + len(outputs[0])]] * len(outputs))
            done += len(outputs[0])
            batches.append([output.detach() for output in outputs])
        grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        model.zero_grad()
        return grads | dict(zip(("logprobs", "entropy"), map(torch.cat, zip(*batches, strict=True)), strict=False))

    measure(run)


KV_LOOP = Peer("kv_loop", scoring.kv_loop, needs=heads.TRL, slow=True)
KV_LOOP_TUNED = Peer("kv_loop_tuned", scoring.tuned(scoring.kv_loop), needs=heads.TRL, slow=True)
Sixth = partial(Case, model="smol_sixth", once=True)
ALL_CUTS = Target(("kv_loop", "flex_tree"), 1, 2)


@compare(
    [
        KV_LOOP,
        KV_LOOP_TUNED,
        Peer("flex_tree", scoring.flex_tree, needs=heads.TRL, compiles=True),
        Peer("products", scoring.bare_products, "limit"),
        ours(our_steps),
    ],
    smoke=[Case(model="toy", trace="toy")],
    default=[Sixth(trace="usual", without=("flex_tree",))],
    full=[Sixth(trace="200_steps"), Sixth(trace="reference_3", without=("flex_tree",))],
    gpu=[
        Case(ALL_CUTS, model="qwen3_0.6b", trace="paper"),
        Case(ALL_CUTS, Target(("products",), 1 / 1.4, 1 / 1.15), model="qwen3_8b", trace="paper"),
    ],
)
def test_step_logprobs(measure, case, device):
    measure_cuts(measure, case, device)


@compare(
    [KV_LOOP, KV_LOOP_TUNED, ours(our_cache)],
    smoke=[Case(model="toy", trace="toy")],
    default=[Sixth(trace="usual")],
    full=[Sixth(trace="reference_3")],
    gpu=[Case(model="qwen3_0.6b", trace="paper")],
)
def test_prefix_cache(measure, case, device):
    measure_cuts(measure, case, device)


BATCHES = [
    Peer("padded_trl", partial(scoring.padded, head=heads.trl), needs=heads.TRL),
    Peer("padded_eager", partial(scoring.padded, head=heads.eager)),
    Peer("padded_tuned", scoring.tuned(partial(scoring.padded, head=heads.trl)), needs=heads.TRL),
    ours(our_batch),
]
GROUP = Target(("padded_trl",), 3, 5)
UNSHARED = Target(("padded_trl", "padded_eager"), 1)
TOY = Case(model="toy", rows=3, shared=9, own=2, reference=5, grads="all")


@compare(
    BATCHES,
    smoke=[TOY],
    default=[
        Case(
            GROUP,
            model="smol",
            rows=16,
            shared=1024,
            own=0,
            reference=128,
            grads="all",
            once=True,
            without=("padded_eager", "padded_tuned"),
        ),
        # Rows of one length, so that a padded batch wastes nothing.
        Sixth(UNSHARED, rows=8, shared=0, own=192, reference=64, grads="none", once=False),
        Sixth(rows=range(2, 9), shared=range(1, 300), own=range(100), reference=range(1, 100), grads="none"),
    ],
    full=[
        Sixth(UNSHARED, rows=4, shared=0, own=192, reference=64, grads="all", once=False),
        Sixth(UNSHARED, rows=1, shared=0, own=20, reference=3, grads="none", once=False),
        Sixth(UNSHARED, rows=1, shared=0, own=100, reference=2000, grads="none"),
        Sixth(UNSHARED, rows=256, shared=0, own=13, reference=3, grads="none"),
        Sixth(rows=16, shared=1024, own=0, reference=128, grads="all", without=("padded_eager",)),
        Sixth(rows=32, shared=128, own=0, reference=32, grads="all"),
    ],
    gpu=[
        Case(GROUP, model="qwen3_0.6b", rows=16, shared=2048, own=0, reference=256, grads="all"),
        *(
            Case(UNSHARED, model="qwen3_0.6b", rows=16, shared=0, own=768, reference=256, grads=grads)
            for grads in ("none", "all")
        ),
    ],
)
def test_ref_logprob(measure, case, device):
    measure_batch(measure, case, device, entropy=False)


@compare(
    BATCHES,
    smoke=[TOY],
    default=[Sixth(rows=4, shared=192, own=0, reference=64, grads="all")],
    gpu=[Case(model="qwen3_0.6b", rows=16, shared=2048, own=0, reference=256, grads="all")],
)
def test_ref_logprob_and_entropy(measure, case, device):
    measure_batch(measure, case, device, entropy=True)
