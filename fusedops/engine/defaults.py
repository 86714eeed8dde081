"""The checkpoint's own sampling settings, from its `generation_config.json`."""

from pathlib import Path
from typing import Any, NamedTuple

from fusedops.checkpoints.files import GENERATION_FILE
from fusedops.checkpoints.settings import refuse_unknown
from fusedops.engine.params import SamplingParams
from fusedops.models.loader.opening import read_generation_config
from fusedops.models.runtime.sampling_settings import Settings

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_HONOURED_KEYS = (*_SAMPLING_KEYS, "do_sample", "eos_token_id", "stop_strings")
# These choose how transformers runs and what it returns, tune a search that is refused anyway, or limit an answer's
# length, which `max_tokens` does here.
_HARMLESS_KEYS = (
    "_from_model_config", "assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind",
    "bos_token_id", "cache_config", "cache_implementation", "compile_config", "continuous_batching_config",
    "decoder_start_token_id", "disable_compile", "early_stopping", "length_penalty", "low_memory", "max_cache_len",
    "max_length", "max_matching_ngram_size", "max_new_tokens", "max_time", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "output_attentions", "output_hidden_states", "output_logits", "output_scores",
    "pad_token_id", "prefill_chunk_size", "prompt_lookup_num_tokens", "remove_invalid_values", "renormalize_logits",
    "return_dict_in_generate", "speculation_type", "target_lookbehind", "transformers_version", "use_cache", "use_mtp",
)  # fmt: skip
# Any other key of transformers' is off at 0 or false, except these.
_OFF_AT_ONE = (
    "encoder_repetition_penalty", "guidance_scale", "num_beam_groups", "num_beams", "num_return_sequences", "typical_p",
)  # fmt: skip


class Defaults(NamedTuple):
    settings: Settings = Settings()
    stops: tuple[str, ...] = ()


def switched_on(options: dict[str, Any]) -> dict[str, Any]:
    """Those of the options of transformers' `generate` that change the text."""

    def is_off(key: str, value: Any) -> bool:
        return value == (1 if key in _OFF_AT_ONE else None if key.endswith("_token_id") else 0)

    return {key: value for key, value in options.items() if key not in _HARMLESS_KEYS and not is_off(key, value)}


def checkpoint_defaults(folder: Path) -> Defaults:
    from transformers import GenerationConfig

    path, fields = folder if folder.is_file() else folder / GENERATION_FILE, read_generation_config(folder) or {}
    given: dict[str, Any] = {name: fields.get(name) for name in _SAMPLING_KEYS}
    if fields.get("do_sample") is False or given["temperature"] is None:
        given["temperature"] = 1.0 if fields.get("do_sample") else 0.0
    try:
        read_by_transformers = {key: fields[key] for key in GenerationConfig().to_dict() if key in fields}
        of_llama_cpp = {key: value for key, value in fields.items() if key.startswith("general.sampling.")}
        refuse_unknown("generation", switched_on(read_by_transformers) | of_llama_cpp, _HONOURED_KEYS)
        params = SamplingParams(**given, stop=fields.get("stop_strings") or ())
    except ValueError as error:
        advice = "remove it from a copy of this file, pass checkpoint_sampling=False, or leave out any --sample"
        raise ValueError(f"{path}: {error}; {advice}") from error
    return Defaults(params._settings(Settings()), tuple(params.stop))
