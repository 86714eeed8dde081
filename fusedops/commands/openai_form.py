"""The lines of OpenAI's batch file, each with a `custom_id`, a `url` and a `body`."""

import argparse

from fusedops.checkpoints.settings import refuse_unknown, require
from fusedops.commands.jobs import NOT_A_RESULT, Job, Result, Started, check_digests, check_id
from fusedops.commands.session import ANSWER_FLAGS, Checkpoint
from fusedops.engine.engine import Engine
from fusedops.engine.request import Request
from fusedops.serving.calls import Call
from fusedops.serving.errors import ApiError
from fusedops.serving.routes import ROUTES

_ID_PREFIX = "batch_req_"  # The digests follow, since OpenAI's form has no other place for them.


class OpenAiForm:
    """A body gets the answer that the server would give, whichever model it names."""

    def __init__(self, args: argparse.Namespace) -> None:
        for flag in ANSWER_FLAGS:
            if getattr(args, flag) is not None and getattr(args, flag) is not False:
                raise ValueError(
                    f"--{flag.replace('_', '-')} is not for OpenAI's batch file, whose bodies have the settings"
                )
        self._batch_size, self._checkpoint = args.batch_size, Checkpoint(args)
        self.digest = self._checkpoint.digest()

    def load(self) -> Engine:
        return self._checkpoint.load(self._batch_size, None, checkpoint_sampling=True)

    def start(self, engine: Engine, job: Job) -> Started:
        first_fields, _ = self.first_fields(job)

        def responded(status: int, body: Result) -> Result:
            response = {"status_code": status, "request_id": f"req_{job.line_digest}", "body": body}
            return first_fields | {"response": response, "error": None}

        def unanswered(result: Result) -> Started:
            return Started([Request.refused("")], lambda: result)

        try:
            call = self._call(engine, job)
        except ApiError as error:
            return unanswered(responded(error.status, error.body()))
        except ValueError as error:
            fault = {"code": "invalid_request", "message": f"line {job.line_number}: {error}"}
            return unanswered(first_fields | {"response": None, "error": fault})

        def result() -> Result:
            for request in call.unchecked():
                request.check()
            try:
                return responded(200, *call.news())
            except ApiError as error:
                return responded(error.status, error.body())

        return Started(call.requests, result)

    def first_fields(self, job: Job) -> tuple[Result, str]:
        own_id = f"{_ID_PREFIX}{job.line_digest}-{self.digest}"
        return {"id": own_id, "custom_id": job.fields.get("custom_id")}, "response"

    def check_earlier(self, result: Result, job: Job) -> None:
        if not {"id", "custom_id", "response"} <= result.keys() or not isinstance(result["response"], dict | None):
            raise ValueError(NOT_A_RESULT)
        check_id(result["custom_id"], job.fields.get("custom_id"))
        check_digests(str(result["id"]).removeprefix(_ID_PREFIX), job, self.digest)

    def has_failed(self, result: Result) -> bool:
        return (result["response"] or {}).get("status_code") != 200

    def _call(self, engine: Engine, job: Job) -> Call:
        """Raises ValueError for a fault in the line, and ApiError for one in its body."""
        if job.error is not None:
            raise ValueError(job.error)
        refuse_unknown("batch", job.fields, ("custom_id", "method", "url", "body"))
        custom_id, method, url = (job.fields.get(name) for name in ("custom_id", "method", "url"))
        require("custom_id", custom_id, isinstance(custom_id, str), "a string")
        require("method", method, method in (None, "POST"), "POST")
        require("url", url, isinstance(url, str) and url in ROUTES, f"one of {', '.join(ROUTES)}")
        route = ROUTES[job.fields["url"]]
        call = route.start(route.parse(job.fields.get("body")), engine.requests, self._checkpoint.name)
        if call.streams:
            raise ApiError(400, "stream: a batch file cannot be streamed", param="stream")
        return call
