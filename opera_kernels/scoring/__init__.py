"""Log-probabilities of references under a Hugging Face model, with each shared prefix computed once."""

from opera_kernels.scoring.branches import EMPTY, Branch, BranchScores, Ids, check_vocabulary
from opera_kernels.scoring.budget import default_max_tokens
from opera_kernels.scoring.cache import PrefixCache
from opera_kernels.scoring.distributed import is_sharded
from opera_kernels.scoring.inputs import as_ids, is_table, table_rows
from opera_kernels.scoring.layers import with_faster_layers
from opera_kernels.scoring.logprob import ref_logprob, ref_logprob_and_entropy, step_logprobs
from opera_kernels.scoring.models import TREE_MODEL_TYPES, max_positions, takes_tree, unwrap
from opera_kernels.scoring.score import Progress, score_branches
from opera_kernels.scoring.text import Encoded, encode_context, encode_continuation

__all__ = [
    "EMPTY",
    "TREE_MODEL_TYPES",
    "Branch",
    "BranchScores",
    "Encoded",
    "Ids",
    "PrefixCache",
    "Progress",
    "as_ids",
    "check_vocabulary",
    "default_max_tokens",
    "encode_context",
    "encode_continuation",
    "is_sharded",
    "is_table",
    "max_positions",
    "ref_logprob",
    "ref_logprob_and_entropy",
    "score_branches",
    "step_logprobs",
    "table_rows",
    "takes_tree",
    "unwrap",
    "with_faster_layers",
]
