"""Which kernels the benchmarks' workloads reach on an H100. Launches are logged and not run, so the sizes are real."""

import itertools

import gpu_peers
import pytest
import workloads

from fusedops import LLM
from fusedops.bench import engines
from fusedops.models.loader import seeded

from . import emulator, stand_ins

pytestmark = [pytest.mark.vendor("cuda"), pytest.mark.usefixtures("real_chip")]

GEMMS = {"LeanGemm", "StreamingGemm", "TiledGemm", "FmaGemm", "ExpandWeights", "mm", "_scaled_mm", "_grouped_mm"}
ATTENTIONS = {"LeanAttention", "MatrixAttention", "FmaAttention", "_flash_attention_forward"}


def intended(fields, work, quant):
    """The kernels of the projections and of attention."""
    is_mixture = "num_experts" in fields
    if work.is_prefill and work.context <= 256:  # It is one graph, whose padded rows are too short for flash attention.
        return {"mm", "MatrixAttention", "LeanGemm"}
    if work.is_prefill:  # The last token goes on alone from the last layer's attention.
        return {"mm", "_flash_attention_forward", "LeanGemm"} | ({"_grouped_mm"} if is_mixture else set())
    gemms = {"LeanGemm"} if work.batch <= 16 else {"TiledGemm"} if quant else {"mm"}
    if quant == "fp8":  # Its head is in int8.
        gemms |= {"_scaled_mm"}
    if is_mixture:  # Each expert gets only a few of the rows, and the router is never quantised.
        gemms |= {"LeanGemm"} | ({"mm"} if work.batch > 16 else set())
    keys_bucket = 1024 if work.context < 1024 else work.context + 512  # The pool's size bounds the larger bucket.
    is_small = work.batch * fields["num_attention_heads"] * keys_bucket <= 4096 * 132
    return gemms | {"LeanAttention" if is_small else "MatrixAttention"}


@pytest.mark.parametrize("size", [name for name in gpu_peers.SIZES if "tiny" not in name])
def test_each_row_of_gpu_peers(gpu, backend, launches, tmp_path, size):
    fields = gpu_peers.SIZES[size].fields | {"num_hidden_layers": 1, "vocab_size": 256, "intermediate_size": 1024}
    if fields["model_type"] == "qwen3_5_text":
        fields |= {"num_hidden_layers": 2, "full_attention_interval": 2}
    if fields["model_type"] == "qwen3_moe":
        # An expert gets the same share of the rows.
        fields |= {"num_hidden_layers": 2, "num_experts": 16, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
    seeded.write_seeded_checkpoint(tmp_path, fields)
    for work in gpu_peers.SIZES[size].works:
        for quant in (None, *work.quants):
            prompts = engines.random_prompts(256, work.batch, work.context)
            engine = engines.Fused(tmp_path, prompts, device=gpu, quant=quant, optimize=work.optimize)
            with emulator.without_running(backend):
                if not work.is_prefill:
                    engine.start_decoding()
                elif work.context <= 256:
                    engine.prefill()  # This captures the graph.
                launches(), stand_ins.calls.clear()
                engine.prefill() if work.is_prefill else engine.decode()
            reached = {launch.family for launch in launches()} | {call.name for call in stand_ins.calls}
            assert reached & (GEMMS | ATTENTIONS) == intended(fields, work, quant), (work, quant)
            assert "SampleTokens" in reached
            assert ("LeanDeltaStep" in reached) == (fields["model_type"] == "qwen3_5_text" and not work.is_prefill)


def test_prefill_under_load_gets_flash_attention(gpu, backend, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256, "head_dim": 16}
    seeded.write_seeded_checkpoint(tmp_path, seeded.QWEN3_0_6B | sizes | {"num_key_value_heads": 1})
    requests, llm = workloads.requests_of("nano-vllm", 256), LLM(tmp_path, device=gpu, cache_tokens=1 << 18)
    stand_ins.calls.clear()
    with emulator.without_running(backend):
        workloads.with_llm(llm, requests)
    flash = sum(call.rows for call in stand_ins.calls if call.name == "_flash_attention_forward")
    share = flash / len(list(itertools.chain.from_iterable(request.prompt for request in requests)))
    print(f"flash attention took {share:.1%} of the prompts' tokens")
    assert share >= 0.9
