import os

import hypothesis
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedops import native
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
    if name == "avx2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this processor has no AVX2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEDOPS_CPU_ISA", name)
        assert native.select_cpu_isa() == name
        yield name
    native.select_cpu_isa()


@pytest.fixture(params=["avx2", "portable"])
def isa(request):
    yield from use_isa(request.param)


@pytest.fixture(params=["avx2", "portable", "reference"])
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
