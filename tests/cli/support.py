"""Sample rows, and the command as a child process."""

import json
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

from opera_cli.main import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "traces.jsonl"
ROW = {"prompt": "Add 5 and 7.", "completion": "<think>\nAdd.\n\nWait, but.\n</think>\n\n12", "reference": "12"}

# Children are forked from a server that has done the slow imports once.
children = multiprocessing.get_context("forkserver")
children.set_forkserver_preload(
    ["opera_cli.job", "transformers.models.auto.tokenization_auto", "transformers.models.llama.modeling_llama"]
)


def traces(groups, size, words=3):
    """Rows in which a group's members lie as far apart as they can."""
    return [
        {
            "id": member * groups + group,
            "prompt": f"Question {group}",
            "completion": f"<think>\n{'the answer ' * words}\n\nWait, {member}.\n\nBut {group}.\n</think>\n\n{member}",
            "reference": f"The answer is {group}.",
        }
        for member in range(size)
        for group in range(groups)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def parse_jsonl(text):
    """Strictly: NaN and Infinity are not JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} in JSON")

    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def start(*args, log, file_limit=None, die_at_rename=False):
    child = children.Process(target=_command, args=([str(arg) for arg in args], log, file_limit, die_at_rename))
    child.start()
    return child


def _command(args, log, file_limit, die_at_rename):
    import torch

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    if die_at_rename:
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    sys.argv, sys.stderr = ["opera-kernels", *args], log.open("w", buffering=1)
    main()
