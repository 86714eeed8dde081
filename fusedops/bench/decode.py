"""Times a whole model's decode and prefill through `LLM`, in each weight format and in transformers."""

from pathlib import Path

from fusedops.bench import engines
from fusedops.bench.ops import check_agreement
from fusedops.bench.timing import Machine, median_seconds
from fusedops.checker import describe
from fusedops.models.loader.config import read_config
from fusedops.weights.formats import QUANT_FORMATS

_CONTEXT = 128
_BASELINE = "transformers"


def print_table(title: str, folder: Path, machine: Machine) -> None:
    prompts = engines.random_prompts(read_config(folder).architecture.vocab, 1, _CONTEXT)
    plain = engines.Fused(folder, prompts, device=machine.device)
    plain_name, ours = describe(plain.model.dtype), dict[str, engines.Fused]()
    baseline = engines.Transformers(engines.load_transformers(folder, plain.model.dtype).to(machine.device), prompts)
    expected, step_bytes = baseline.prefill(), {_BASELINE: plain.model.bytes_per_step([_CONTEXT])}
    for quant in (None, *QUANT_FORMATS):
        name = quant or plain_name
        ours[name] = engine = engines.Fused(folder, prompts, device=machine.device, quant=quant) if quant else plain
        step_bytes[name] = engine.model.bytes_per_step([_CONTEXT])
        for logits in engine.logits():
            check_agreement(f"{name} and transformers", logits, expected, engines.TOLERANCES[quant])
        engine.prefill()

    rivals: dict[str, engines.Engine] = {_BASELINE: baseline, **ours}
    prefill = median_seconds({name: rival.prefill for name, rival in rivals.items()}, seconds=machine.seconds)
    for engine in ours.values():
        engine.start_decoding()
        engine.decode()
    timings = machine.time({name: rival.decode for name, rival in rivals.items()}, rounds=engines.MOST_ROUNDS - 1)
    print(f"\n{title}: batch 1, {_CONTEXT} tokens of context, {timings.bytes_per_second / 1e9:.1f} GB/s")
    row = "{:14}{:>10}{:>7}{:>14}{:>17}{:>13}{:>11}".format
    print(row("", "decode/s", "GB/s", "limit", "vs transformers", f"vs {plain_name}", "prefill/s"))
    for name, seconds in timings.seconds.items():
        read = step_bytes[name] * engines.STEPS
        speeds = f"{engines.STEPS / seconds:.1f}", f"{read / seconds / 1e9:.1f}", timings.share(name, read)
        ratios = (f"{timings.ratio(name, other).median:.2f}x" for other in (_BASELINE, plain_name))
        print(row(name, *speeds, *ratios, f"{_CONTEXT / prefill[name]:.0f}"))
