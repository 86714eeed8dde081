"""The batch lines that have a prompt or messages, and the fields of `SamplingParams`."""

import argparse
import dataclasses
from typing import Any

from fusedops.commands.jobs import NOT_A_RESULT, Job, Result, Started, check_digests, check_id
from fusedops.commands.session import Session, nth_params
from fusedops.engine.engine import Engine
from fusedops.engine.params import SamplingParams
from fusedops.engine.request import Request

_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
_FIELD_TYPES = {
    "messages": (list, "a list"),
    "tools": (list, "a list"),
    "chat_template_kwargs": (dict, "an object"),
    "raw": (bool, "true or false"),
}


def _id_of(job: Job) -> Any:
    """A line without an id gets its own number among the lines that are not blank."""
    return job.fields.get("id", job.index + 1)


class PlainForm:
    def __init__(self, args: argparse.Namespace) -> None:
        self._session = Session(args)
        self.digest = self._session.checkpoint.digest()

    def load(self) -> Engine:
        return self._session.load(self._session.args.batch_size)

    def start(self, engine: Engine, job: Job) -> Started:
        try:
            request = self._request(engine, job)
        except ValueError as error:
            request = Request.refused(str(error))

        def result() -> Result:
            completion = engine.completion(request)
            return {
                "id": _id_of(job),
                **vars(completion),
                "error": completion.error and f"line {job.line_number}: {completion.error}",
                **({"metadata": job.fields["metadata"]} if "metadata" in job.fields else {}),
                "digest": f"{job.line_digest}-{self.digest}",
            }

        return Started([request], result)

    def first_fields(self, job: Job) -> tuple[Result, str]:
        return {"id": _id_of(job)}, "text"

    def check_earlier(self, result: Result, job: Job) -> None:
        if not {"id", "finish_reason"} <= result.keys():
            raise ValueError(NOT_A_RESULT)
        check_id(result["id"], _id_of(job))
        if "digest" in result:  # Files from release 0.2.0 have none.
            check_digests(str(result["digest"]), job, self.digest)

    def has_failed(self, result: Result) -> bool:
        return result["finish_reason"] == "error"

    def _request(self, engine: Engine, job: Job) -> Request:
        if job.error is not None:
            raise ValueError(job.error)
        fields = {name: value for name, value in job.fields.items() if value is not None}
        if ("prompt" in fields) == ("messages" in fields):
            raise ValueError("it must have either prompt or messages")
        if unknown := fields.keys() - _SAMPLING_FIELDS - _FIELD_TYPES.keys() - {"id", "metadata", "prompt"}:
            raise ValueError(f"unknown field {min(unknown)!r:.80}")
        for name, (kind, in_words) in _FIELD_TYPES.items():
            if name in fields and not isinstance(fields[name], kind):
                raise ValueError(f"{name} must be {in_words}, got {fields[name]!r:.80}")
        own_settings = {name: fields[name] for name in fields.keys() & _SAMPLING_FIELDS}
        params = dataclasses.replace(nth_params(self._session.params, job.index), **own_settings)
        options = fields.get("chat_template_kwargs", {}) | ({"tools": fields["tools"]} if fields.get("tools") else {})

        prompt, is_raw = fields.get("prompt", ""), fields.get("raw", not self._session.is_templated)
        if "messages" in fields and fields.get("raw"):
            raise ValueError("raw is for a prompt; messages need the chat template")
        if "prompt" in fields and (is_raw or not isinstance(prompt, str)):
            if options:
                raise ValueError(f"{min(options):.80} needs the chat template, which this prompt does not go through")
            return engine.requests.prompt(prompt, params)
        self._session.tokenizer.template.check_options_from_outside(options)
        messages = fields.get("messages", [{"role": "user", "content": prompt}])
        return self._session.chat_request(engine, messages, params, options)
