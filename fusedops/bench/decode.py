"""Times a whole model's decode and prefill, in each weight format and in transformers."""

from pathlib import Path

from fusedops import models
from fusedops.bench import engines
from fusedops.bench.ops import check_agreement
from fusedops.bench.timing import Machine, median_seconds
from fusedops.checker import describe
from fusedops.weights.formats import QUANT_FORMATS

_CONTEXT = 128
_BASELINE = "transformers"


def print_table(title: str, folder: Path, machine: Machine) -> None:
    plain = models.load(folder, device=machine.device)
    plain_name, prompts = describe(plain.dtype), engines.random_prompts(plain.vocab_size, 1, _CONTEXT)
    rivals: dict[str, engines.Engine] = {
        _BASELINE: engines.Transformers(engines.load_transformers(folder, plain.dtype).to(machine.device), prompts)
    }
    expected, step_bytes = rivals[_BASELINE].prefill(), {_BASELINE: plain.bytes_per_step([_CONTEXT])}
    for quant in (None, *QUANT_FORMATS):
        name, model = quant or plain_name, models.load(folder, device=machine.device, quant=quant) if quant else plain
        rivals[name], step_bytes[name] = engines.Fused(model, prompts), model.bytes_per_step([_CONTEXT])
        check_agreement(f"{name} and transformers", rivals[name].prefill(), expected, engines.TOLERANCES[quant])

    prefill = median_seconds({name: rival.prefill for name, rival in rivals.items()}, seconds=machine.seconds)
    timings = machine.time({name: rival.decode for name, rival in rivals.items()}, rounds=15)
    print(f"\n{title}: batch 1, {_CONTEXT} tokens of context, {timings.bytes_per_second / 1e9:.1f} GB/s")
    row = "{:14}{:>10}{:>7}{:>14}{:>17}{:>13}{:>11}".format
    print(row("", "decode/s", "GB/s", "limit", "vs transformers", f"vs {plain_name}", "prefill/s"))
    for name, seconds in timings.seconds.items():
        read = step_bytes[name] * engines.STEPS
        speeds = f"{engines.STEPS / seconds:.1f}", f"{read / seconds / 1e9:.1f}", timings.share(name, read)
        ratios = (f"{timings.ratio(name, other).median:.2f}x" for other in (_BASELINE, plain_name))
        print(row(name, *speeds, *ratios, f"{_CONTEXT / prefill[name]:.0f}"))
