"""Rewards for reasoning traces: OPERA, the likelihood rewards and an answer verifier."""

from opera_kernels.rewards.answers import verify
from opera_kernels.rewards.audits import Audit, Probe, Share, audit
from opera_kernels.rewards.base import Reward
from opera_kernels.rewards.calls import likelihood, score
from opera_kernels.rewards.chat import encode_prompt, end_of_turn, stop_ids
from opera_kernels.rewards.decoding import Decoded, Decoder
from opera_kernels.rewards.formats import Format, Spans
from opera_kernels.rewards.jepo import Jepo
from opera_kernels.rewards.likelihoods import AvgLogprob, AvgProb, GeoProb, Likelihood, Logprob, Probability
from opera_kernels.rewards.opera import Opera
from opera_kernels.rewards.plan import Plan, SampleError
from opera_kernels.rewards.profiles import Profile, Step, profile
from opera_kernels.rewards.registry import REWARDS, get
from opera_kernels.rewards.samples import Encoder, Sample
from opera_kernels.rewards.scores import STATUSES, Score, Scores, flat_warning, length_correlations, part_means
from opera_kernels.rewards.steps import KEYWORDS, STEP_SEPARATOR, keyword_pattern, keywords_of, split_steps
from opera_kernels.rewards.verifier import Verifier

__all__ = [
    "KEYWORDS",
    "REWARDS",
    "STATUSES",
    "STEP_SEPARATOR",
    "Audit",
    "AvgLogprob",
    "AvgProb",
    "Decoded",
    "Decoder",
    "Encoder",
    "Format",
    "GeoProb",
    "Jepo",
    "Likelihood",
    "Logprob",
    "Opera",
    "Plan",
    "Probability",
    "Probe",
    "Profile",
    "Reward",
    "Sample",
    "SampleError",
    "Score",
    "Scores",
    "Share",
    "Spans",
    "Step",
    "Verifier",
    "audit",
    "encode_prompt",
    "end_of_turn",
    "flat_warning",
    "get",
    "keyword_pattern",
    "keywords_of",
    "length_correlations",
    "likelihood",
    "part_means",
    "profile",
    "score",
    "split_steps",
    "stop_ids",
    "verify",
]
