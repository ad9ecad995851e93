import functools
import json

import mlx.core as mx
import pytest

from mlxrunner.models.sources import find_checkpoint
from tests.harness import Server
from tests.tiny import write_model

mx.disable_compile()  # on a CPU it needs a C++ compiler

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=["on", "off"])
def kernels(request, monkeypatch):
    """Off is the code that Metal and CUDA run."""
    monkeypatch.setenv("MLXRUNNER_KERNELS", request.param)
    return request.param == "on"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model. It is shared between tests: do not change it."""

    @functools.cache
    def make(architecture="llama", **options):
        return write_model(tmp_path_factory.mktemp(architecture), architecture, **options)

    return make


@pytest.fixture(scope="session")
def smol_folder():
    return find_checkpoint(SMOL, download=True).files["config.json"].parent


@pytest.fixture(scope="session")
def smol(smol_folder):
    with Server(smol_folder) as server:
        yield server


@pytest.fixture(scope="session")
def server(tiny, tmp_path_factory):
    with Server(tiny(), cache_dir=tmp_path_factory.mktemp("caches")) as server:
        yield server


@pytest.fixture(scope="session")
def torch_smol(smol_folder):
    """SmolLM2-135M in PyTorch float32: its tokenizer, and a function from ids to log-probabilities."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)

    @torch.no_grad()
    def logprobs(ids):
        return model(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()

    return AutoTokenizer.from_pretrained(smol_folder), logprobs


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
