"""The families of models that load, by transformers' `model_type`. Each file describes one architecture."""

from fusedops.models.families import gemma3, gpt_oss, granite, llama, mixtral, phi3, qwen3, qwen3_5, smollm3

FAMILIES = {
    model_type: family
    for module in (qwen3, qwen3_5, llama, gemma3, gpt_oss, phi3, mixtral, smollm3, granite)
    for model_type, family in module.FAMILIES.items()
}
