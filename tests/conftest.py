import contextlib
import gc
import importlib
import os

import hypothesis
import pytest
import torch
from support import backends, extensions
from support.backends import DEVICES, EMULATED_ISAS, EMULATORS, ISAS, use_isa
from support.oracles import bounds

from fusedops.ops import composition

# Any fallback is then an error, so a passing test has run the kernels. Child processes inherit it.
os.environ["FUSEDOPS_STRICT"] = "1"
# Spares Inductor its trial builds and its pool of compilers, each of which imports torch again.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# A full collection walks every object of torch and transformers, and tracing sets one off very often.
gc.set_threshold(50_000, 20, 20)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", "60")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--emulate", choices=EMULATORS, help="test this backend's kernels on the CPU, and nothing else")
    parser.addoption("--default-kernels-only", action="store_true", help="leave out the tests that name a backend")


def pytest_configure(config):
    if config.getoption("emulate"):  # Only the tests of the first-use check give its child a pretend GPU.
        os.environ["FUSEDOPS_GPU_CHECK"] = "0"


def _own_folder(config):
    name = config.getoption("emulate")
    return name and EMULATORS[name]


def pytest_ignore_collect(collection_path, config):
    """An emulator's own tests need its toolchain."""
    if collection_path.name in set(EMULATORS.values()) - {_own_folder(config)}:
        return True


def pytest_generate_tests(metafunc):
    """`backend` is whatever can serve the ops, and `isa` one of the CPU's instruction sets."""
    emulator = metafunc.config.getoption("emulate")
    isas = EMULATED_ISAS if emulator == "cpu" else [] if emulator else ISAS
    others = [] if emulator == "cpu" else [emulator] if emulator else ["reference", *DEVICES]
    for name, choices in (("backend", [*isas, *others]), ("isa", isas or ISAS)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, choices, indirect=True)


def pytest_collection_modifyitems(config, items):
    items[:] = filter(extensions.is_worth_running, items)
    if config.getoption("default_kernels_only"):
        items[:] = [item for item in items if not {"backend", "isa"} & set(item.fixturenames)]
    for fixture, kept in (("gpu", ("cuda", "hip")), ("cpu_or_gpu", (ISAS[0], "cuda"))):
        items[:] = [i for i in items if fixture not in i.fixturenames or i.callspec.params["backend"] in kept]
    if folder := _own_folder(config):
        emulated = (config.getoption("emulate"),)
        items[:] = [item for item in items if all(mark.args == emulated for mark in item.iter_markers("vendor"))]
        served = {"backend", "isa"} if folder == "cpu" else {"backend"}
        items[:] = [item for item in items if served & set(item.fixturenames) or item.path.parent.name == folder]


def pytest_terminal_summary(terminalreporter, config):
    emulator = config.getoption("emulate")
    ran = ", ".join(EMULATED_ISAS if emulator == "cpu" else [f"emulated {emulator}"] if emulator else ISAS + DEVICES)
    terminalreporter.write_line(f"kernels under test: {ran}")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def isa(request):
    if request.param in ISAS:
        yield from use_isa(request.param)
        return
    with backends.emulated(request.param), bounds.following(request.param):
        yield request.param


@pytest.fixture
def serving(request):
    """Makes the context in which a backend, by name, serves the ops."""
    if request.config.getoption("emulate"):
        return backends.emulated
    return lambda name: backends.references() if name == "reference" else backends.on_device(name)


@pytest.fixture
def backend(request, serving):
    if request.param in ISAS:
        yield from use_isa(request.param)
        return
    if "device" not in request.fixturenames or request.param in ("reference", "ascend"):
        context = serving(request.param)
    elif request.config.getoption("emulate"):
        context = importlib.import_module("gpu.emulator").pretend_device(request.param)
    else:
        context = contextlib.nullcontext()
    with context, bounds.following(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    """Where a test puts a model so that the backend serves it: on a real accelerator, the pretend GPU, or the CPU."""
    return {"cuda": "cuda", "hip": "cuda", "npu": "npu"}.get(backend, "cpu")


@pytest.fixture
def gpu(device):
    """For a test of the code that only a GPU runs. On another backend it is not collected."""
    return device


@pytest.fixture
def training_gpu(request, backend, gpu):
    """The same, for a test that runs backward passes there."""
    is_pretend = request.config.getoption("emulate")
    with importlib.import_module("gpu.emulator").training(backend) if is_pretend else contextlib.nullcontext():
        yield gpu


@pytest.fixture
def cpu_or_gpu(device):
    """For a test of the code above the kernels, to which one instruction set and one vendor are like another."""
    return device


@pytest.fixture
def set_threads():
    original = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original)


@pytest.fixture
def set_fast_bf16_gemm(monkeypatch):
    """Lists this processor among those on which PyTorch has a fast bf16 GEMM, or strikes it off."""

    def forget_answers():
        for function in vars(composition).values():
            getattr(function, "cache_clear", lambda: None)()

    def set_fast(is_fast):
        monkeypatch.setitem(composition._NATIVE_ARITHMETIC, torch.bfloat16, set(ISAS if is_fast else ()))
        forget_answers()

    yield set_fast
    forget_answers()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small Qwen3 checkpoint with a tokenizer."""
    from support.checkpoints import (  # The op tests run without transformers.
        LETTERS,
        make_model,
        write_letter_tokenizer,
    )

    folder = tmp_path_factory.mktemp("tiny")
    make_model(head_dim=32, vocab_size=len(LETTERS), max_position_embeddings=200).save_pretrained(folder)
    write_letter_tokenizer(folder)
    return str(folder)


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    """A small chat model that can write any text."""
    from support.chat_models import write_babbler

    folder = tmp_path_factory.mktemp("babbler")
    write_babbler(folder)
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
