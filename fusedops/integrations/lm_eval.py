"""The model `fusedops` for lm-evaluation-harness. Needs the `eval` extra.

Importing this registers it. `python -m fusedops.integrations.lm_eval` is the harness's own command with that done.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from fusedops.engine.llm import LLM
from fusedops.engine.params import SamplingParams

_DEFAULT_NEW_TOKENS = 256  # The harness's own.


@register_model("fusedops")
class FusedopsLM(TemplateLM):
    """Gives the results of the harness's `hf` model, through `fusedops.LLM`.

    Args:
        pretrained: a folder, or the id of a model on the Hugging Face hub.
        max_length: the most tokens in a window; by default the model's context.
        batch_size, max_batch_size: the harness passes these. They are unused, since `LLM` batches continuously.
        options: those of `fusedops.LLM`, such as `quant`, `dtype` and `max_batch`.
    """

    def __init__(
        self, pretrained: str, *, max_length: int | None = None, device: str | None = None, batch_size: Any = None,
        max_batch_size: Any = None, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        # The harness asks for a GPU unless it is told otherwise.
        has_device = device is not None and (not device.startswith("cuda") or torch.cuda.is_available())
        self._llm = LLM(pretrained, device=device if has_device else "cpu", **options)
        self.tokenizer = self._llm._intake.tokenizer_for("evaluation").hf
        self.max_length = min(max_length or sys.maxsize, self._llm.model.context_length)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """The harness cuts long texts itself, so there is no limit here. A chat template may have added the BOS."""
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **options)

    def _loglikelihood_tokens(
        self, requests: Sequence[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        """A context that is too long loses its beginning."""
        pairs = ((context[-max(self.max_length + 1 - len(rest), 1) :], rest) for _, context, rest in requests)
        return list(tqdm(self._llm._scores(pairs), "log-likelihood", len(requests), disable=disable_tqdm))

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
            self.tok_encode(request.args[0])[-max(self.max_length - own.max_tokens, 1) :]
            for request, own in zip(requests, params, strict=True)
        ]
        completions = self._llm.generate(prompts, params, progress=not disable_tqdm)
        for completion in completions:
            if completion.error is not None:
                raise ValueError(completion.error)
        return [completion.text or "" for completion in completions]

    @staticmethod
    def _sampling_params(task_options: dict[str, Any]) -> SamplingParams:
        """The harness settles whether to sample. What the task leaves out is the checkpoint's, as in transformers."""
        options: dict[str, Any] = dict(normalize_gen_kwargs(task_options, _DEFAULT_NEW_TOKENS))
        if not options.pop("do_sample", False):
            options["temperature"] = 0.0
        stops = [stop for stop in options.pop("until") if stop]
        return SamplingParams(stop=stops, max_tokens=options.pop("max_gen_toks"), **options)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
