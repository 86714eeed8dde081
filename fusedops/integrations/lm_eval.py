"""The model `fusedops` for lm-evaluation-harness. Needs the `eval` extra.

Importing this registers it. `python -m fusedops.integrations.lm_eval` is the harness's own command with that done.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from fusedops.checkpoints.settings import refuse_unknown
from fusedops.engine.defaults import switched_on
from fusedops.engine.engine import Engine
from fusedops.engine.params import Completion, SamplingParams

_DEFAULT_NEW_TOKENS = 256  # The harness's own.
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - {"stop", "max_tokens"}
# Arguments of the `hf` model that only say how transformers should run. `LLM` batches continuously, up to `max_batch`.
_HARMLESS_ARGUMENTS = (
    "attn_implementation", "batch_size", "logits_cache", "low_cpu_mem_usage", "max_batch_size", "trust_remote_code",
    "use_fast_tokenizer",
)  # fmt: skip
# Its others, with the values at which they ask for nothing.
_OFF_ARGUMENTS = {
    "backend": ("default", "causal"),
    "softmax_dtype": (None, "float32"),
    **dict.fromkeys(("parallelize", "truncation", "autogptq", "gptqmodel", "subfolder"), (None, False, "")),
}


@register_model("fusedops")
class FusedopsLM(TemplateLM):
    """Gives the results of the harness's `hf` model, on the engine of `fusedops.LLM`.

    Args:
        pretrained: a folder, or the id of a model on the Hugging Face hub.
        max_length: the most tokens in a window; by default the model's context.
        peft, add_bos_token, prefix_token_id, enable_thinking, think_end_token, chat_template_args: as for `hf`.
        options: those of `fusedops.LLM`, such as `quant`, `dtype` and `max_batch`.
    """

    def __init__(
        self, pretrained: str, *, max_length: int | None = None, device: str | None = None, peft: str | None = None,
        add_bos_token: bool | None = None, prefix_token_id: int | None = None, enable_thinking: bool | None = None,
        think_end_token: str | int | None = None, chat_template_args: dict[str, Any] | None = None, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking needs think_end_token, so that the thinking is not scored as the answer")
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_options, self._add_bos_token = (chat_template_args or {}) | thinking, add_bos_token
        self._prefix_token_id = prefix_token_id
        self._think_end = int(think_end_token or 0) if str(think_end_token).isdigit() else think_end_token

        # The harness asks for a GPU unless it is told otherwise.
        has_device = device is not None and (not device.startswith("cuda") or torch.cuda.is_available())
        options = {name: value for name, value in options.items() if not _is_harmless(name, value)}
        options |= {"adapter": peft} if peft else {}
        self._engine = Engine(pretrained, device=device if has_device else "cpu", **options)
        tokenizer, context = self._engine.requests.tokenizer_for("evaluation"), self._engine.model.context_length
        tokenizer.template.check_options(chat_template_args or {})
        self.tokenizer, self.max_length = tokenizer.hf, max_length or context
        if self.max_length > context:
            raise ValueError(f"max_length must be at most the model's context of {context}, got {max_length}")

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        if self._prefix_token_id is not None:
            return self._prefix_token_id
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """The harness cuts long texts itself, so there is no limit here. A chat template may have added the BOS."""
        if add_special_tokens is None:
            has_bos = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_bos and self._add_bos_token is not False
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **options, **self._template_options)

    def _loglikelihood_tokens(
        self, requests: Sequence[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        """A context that is too long loses its beginning."""
        if (longest := max((len(rest) for *_, rest in requests), default=0)) > self.max_length:
            raise ValueError(f"a continuation has {longest} tokens, and max_length is {self.max_length}")
        pairs = ((context[len(rest) - self.max_length - 1 :], rest) for _, context, rest in requests)
        return list(tqdm(self._engine.scores(pairs), "log-likelihood", len(requests), disable=disable_tqdm))

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, *utils.make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
        ]
        totals = [0.0] * len(requests)
        for (index, *_), (logprob, _) in zip(windows, self._loglikelihood_tokens(windows, disable_tqdm), strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        params = [self._sampling_params(request.args[1]) for request in requests]
        prompts = [
            self.tok_encode(request.args[0])[own.max_tokens - self.max_length :]
            for request, own in zip(requests, params, strict=True)
        ]
        # As in a chat, `until` ends only the answer, and not any thinking before it.
        started = map(functools.partial(self._engine.requests.prompt, is_chat=True), prompts, params)
        return [self._answer(each) for each in self._engine.completions(started, len(prompts), not disable_tqdm)]

    def _answer(self, completion: Completion) -> str:
        """Its text, less any thinking."""
        if completion.error is not None:
            raise ValueError(completion.error)
        text, end = completion.text or "", self._think_end
        if isinstance(end, int) and end in completion.token_ids:
            thinking = completion.token_ids[: len(completion.token_ids) - completion.token_ids[::-1].index(end)]
            text = text[len(self.tokenizer.decode(thinking, skip_special_tokens=True)) :]
        return text if end is None else (text.rpartition(end)[2] if isinstance(end, str) else text).lstrip()

    def _sampling_params(self, task_options: dict[str, Any]) -> SamplingParams:
        """The harness settles whether to sample. What the task leaves out is the checkpoint's, as in transformers."""
        options: dict[str, Any] = dict(normalize_gen_kwargs(task_options, _DEFAULT_NEW_TOKENS))
        stops, new_tokens = [stop for stop in options.pop("until") if stop], options.pop("max_gen_toks")
        if new_tokens >= self.max_length:
            raise ValueError(f"max_gen_toks must be less than max_length, {self.max_length}, got {new_tokens}")
        if not options.pop("do_sample", False):
            options["temperature"] = 0.0
        own = {name: options.pop(name) for name in _SAMPLING_FIELDS if name in options}
        refuse_unknown("generation", switched_on(options) | {"max_length": options.get("max_length")}, ())
        return SamplingParams(stop=stops, max_tokens=new_tokens, **own)


def _is_harmless(argument: str, value: Any) -> bool:
    return argument in _HARMLESS_ARGUMENTS or (argument in _OFF_ARGUMENTS and value in _OFF_ARGUMENTS[argument])


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
