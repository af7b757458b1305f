from torch import Tensor

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def cuda_obstacle() -> str | None: ...
def prefer_huge_pages(tensor: Tensor, /) -> None: ...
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
