from torch import Tensor

PADDING: int

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def cuda_obstacle() -> str | None: ...
def prefer_huge_pages(tensor: Tensor, /) -> None: ...
def linear_logprobs_forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    squash: float | None,
    scale: float,
    with_entropy: bool,
    logp: Tensor,
    entropy: Tensor,
    normaliser: Tensor,
    threads: int,
    /,
) -> None: ...
def linear_logprobs_gradient(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    squash: float | None,
    scale: float,
    dlogp: Tensor,
    dentropy: Tensor | None,
    entropy: Tensor | None,
    normaliser: Tensor,
    dx: Tensor,
    threads: int,
    /,
) -> None: ...
def token_logprobs_forward(
    logits: Tensor,
    target: Tensor,
    scale: float,
    ignore_index: int,
    with_entropy: bool,
    logp: Tensor,
    entropy: Tensor,
    normaliser: Tensor,
    threads: int,
    stream: int,
    /,
) -> None: ...
def token_logprobs_backward(
    logits: Tensor,
    target: Tensor,
    scale: float,
    ignore_index: int,
    dlogp: Tensor,
    dentropy: Tensor | None,
    entropy: Tensor | None,
    normaliser: Tensor,
    dlogits: Tensor,
    threads: int,
    stream: int,
    /,
) -> None: ...

_TreeOptions = tuple[Tensor, Tensor | None, Tensor | None, int, float, float]

def tree_attention_forward(
    query: Tensor, key: Tensor, value: Tensor, options: _TreeOptions, out: Tensor, lse: Tensor, threads: int, /
) -> None: ...
def tree_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: _TreeOptions,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dquery: Tensor,
    dkey: Tensor,
    dvalue: Tensor,
    delta: Tensor,
    threads: int,
    /,
) -> None: ...
