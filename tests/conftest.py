import os

import hypothesis
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedops import native
from fusedops.models import seeded
from fusedops.ops.registry import OPS

# Any fallback is then an error, so a passing test has run the kernels. Child processes inherit it.
os.environ["FUSEDOPS_STRICT"] = "1"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", "60")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

_ISA_FEATURES = {"avx512": ["avx512_bw", "avx512_dq", "avx512_vl"], "avx2": ["avx2", "fma3"], "portable": []}
ISAS = [isa for isa, features in _ISA_FEATURES.items() if all(map(torch.cpu.get_capabilities().get, features))]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"instruction sets that this processor runs: {', '.join(ISAS)}")


class UseReferences(TorchDispatchMode):
    """Serves each op as the fallback would."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace != "fusedops":
            return function(*args, **(kwargs or {}))
        op = OPS[function._opname]
        op.check(*args)
        return op.reference(*args)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def use_isa(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEDOPS_CPU_ISA", name)
        assert native.select_cpu_isa() == name
        yield name
    native.select_cpu_isa()


@pytest.fixture(params=ISAS)
def isa(request):
    yield from use_isa(request.param)


@pytest.fixture(params=[*ISAS, "reference"])
def backend(request):
    if request.param == "reference":
        with UseReferences():
            yield request.param
    else:
        yield from use_isa(request.param)


@pytest.fixture
def set_threads():
    original = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small Qwen3 checkpoint with a tokenizer."""
    from checkpoints import LETTERS, make_model  # The op tests run without transformers.

    folder = tmp_path_factory.mktemp("tiny")
    make_model(head_dim=32, vocab_size=len(LETTERS), max_position_embeddings=200).save_pretrained(folder)
    seeded.write_letter_tokenizer(folder, LETTERS)
    return str(folder)


@pytest.fixture
def hub_serving(monkeypatch):
    """Stands in for a hub that serves only the given models."""
    import huggingface_hub

    download = huggingface_hub.snapshot_download

    def serve(*served):
        def refuse_others(repository, **options):
            if repository not in served:
                raise OSError("403 Forbidden")
            return download(repository, **options)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse_others)

    return serve
