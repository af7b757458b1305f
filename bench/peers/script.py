"""`python -m bench.peers.script ROWS MODEL`: the script that one would write in place of `opera-kernels score`."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.peers import rewards, scoring
from bench.peers.layout import Row


@torch.no_grad()
def main(path: str, name: str) -> None:
    rows = [Row(**json.loads(line)) for line in Path(path).read_bytes().splitlines()]
    model = AutoModelForCausalLM.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")
    results = rewards.opera(model, AutoTokenizer.from_pretrained(name), rows, scorer=scoring.separate_passes)
    for row, reward, hybrid in zip(rows, *results, strict=True):
        print(json.dumps(row._asdict() | {"reward": reward, "hybrid_logprob": hybrid}))


if __name__ == "__main__":
    main(*sys.argv[1:])
