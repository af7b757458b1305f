"""Fixtures and settings for every test."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.tiny import tiny_model, tiny_tokenizer

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory, tokenizer):
    """A folder that `from_pretrained` loads: the `model` and `tokenizer` fixtures, saved."""
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"
