"""The bodies of OpenAI's requests. A field is declared here, or is harmless, or is refused by name.

Only types are checked here. `SamplingParams` checks the ranges of its own fields.
"""

import dataclasses
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field

from fusedops.engine.params import SamplingParams
from fusedops.models.runtime.sampling_settings import MAX_LOGPROBS
from fusedops.serving import limits
from fusedops.serving.errors import ApiError

# These label a request for OpenAI's own records, caches and queues, or only make its answer come sooner.
HARMLESS_FIELDS = (
    "user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
    "service_tier", "prediction",
)  # fmt: skip
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - {"max_tokens", "logprobs"}
_LEAST_TOP_P = 1e-9

# One prompt or several, each a text or token ids. The engine checks the items.
_Prompts = str | Annotated[list[Any], Field(min_length=1)]


def _as_integer(value: Any) -> Any:
    """JSON has one kind of number, and some clients write 2 as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


_Integer = Annotated[int, pydantic.BeforeValidator(_as_integer)]


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None and name not in HARMLESS_FIELDS}


class JsonSchema(_Strict):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False  # A schema is always enforced.


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("response_format must have json_schema if, and only if, that is its type")
        if self.json_schema is not None:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class Function(_Strict):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class _AllowedList(_Strict):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1, max_length=limits.MAX_TOOLS)


class AllowedTools(_Strict):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedList


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(_Strict):
    model: str | None = None

    @property
    def sequences(self) -> int:
        """How many requests the engine runs for it."""
        raise NotImplementedError

    @property
    def has_grammar(self) -> bool:
        """Whether it may take seconds to start, since a grammar has to be compiled."""
        return False


class GeneratingBody(Body):
    n: _Integer = Field(1, ge=1, le=limits.MAX_N)
    max_tokens: _Integer | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, float] | None = None
    seed: _Integer | None = None
    stop: str | list[str] = []
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # The rest are not OpenAI's.
    top_k: _Integer | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: _Integer = 0
    stop_token_ids: list[int] = Field([], max_length=limits.MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = False
    regex: str | None = None
    choices: list[str] | None = None

    @property
    def has_grammar(self) -> bool:
        return self.response_format.type != "text" or self.regex is not None or self.choices is not None

    def sampling(self) -> dict[str, Any]:
        """The arguments of `SamplingParams`, apart from the length and the log-probabilities."""
        fields = {name: value for name, value in self if name in _SAMPLING_FIELDS}
        if self.top_p == 0:  # OpenAI allows it, and then keeps the likeliest token.
            fields["top_p"] = _LEAST_TOP_P
        if self.seed is not None:
            fields["seed"] = self.seed % 2**64
        return fields | {"json_schema": self.response_format.as_schema()}


class ChatBody(GeneratingBody):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    max_completion_tokens: _Integer | None = None
    logprobs: bool = False
    top_logprobs: _Integer = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    verbosity: Literal["low", "medium", "high"] | None = None  # A hint, for a template that reads it.
    chat_template_kwargs: dict[str, Any] = {}
    # These pass only at the values that ask for nothing.
    store: Literal[False] = False
    modalities: list[Literal["text"]] = []

    @property
    def has_grammar(self) -> bool:
        is_held = self.tool_choice not in ("auto", "none") or any(tool.function.strict for tool in self.tools)
        return is_held or super().has_grammar

    @property
    def sequences(self) -> int:
        return self.n


class CompletionBody(GeneratingBody):
    prompt: _Prompts
    echo: bool = False
    logprobs: _Integer | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        return _listed(self.prompt)

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.n


class EmbeddingBody(Body):
    input: _Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Integer | None = Field(None, ge=1)

    @property
    def texts(self) -> list[Any]:
        return _listed(self.input)

    @property
    def sequences(self) -> int:
        return len(self.texts)


def _listed(prompts: str | list[Any]) -> list[Any]:
    return prompts if isinstance(prompts, list) and isinstance(prompts[0], str | list) else [prompts]


_Body = TypeVar("_Body", bound=Body)


def parse(kind: type[_Body], fields: Any) -> _Body:
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    _check_size(fields)
    try:
        body = kind.model_validate(fields)
    except pydantic.ValidationError as error:
        # Each branch of a union has its own fault, and the deepest one comes from the branch that was meant.
        fault = max(error.errors(), key=lambda each: len(each["loc"]))
        name = _path_in(fields, fault["loc"], is_missing=fault["type"] == "missing")
        cause = "this field is not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
        raise ApiError(400, f"{name}: {cause}", param=name, code=_code_of(fault["type"])) from None
    limits.check_body_limit(body.sequences, limits.MAX_SEQUENCES, "results")
    return body


def _check_size(fields: dict[str, Any]) -> None:
    """A chat template, or the list of a body's faults, takes far more time and memory for a value than JSON does."""
    level: list[Any] = [{name: value for name, value in fields.items() if name not in ("prompt", "input")}]
    count = 0
    for _ in range(limits.MAX_JSON_DEPTH):
        count += sum(map(len, level))
        limits.check_body_limit(count, limits.MAX_JSON_VALUES, "JSON values, or more")
        values = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return
    raise ApiError(400, f"the body is nested more than {limits.MAX_JSON_DEPTH} deep", code="limit_exceeded")


def _code_of(fault: str) -> str:
    """OpenAI's code for pydantic's type of fault."""
    named = {"extra_forbidden": "unsupported_parameter", "missing": "missing_required_parameter"}
    return named.get(fault, "invalid_type" if fault.endswith("_type") else "invalid_value")


def _path_in(fields: Any, location: tuple[Any, ...], *, is_missing: bool) -> str:
    """pydantic's location also names the branches of unions, which are no part of the body."""
    path = []
    for part in location:
        if (isinstance(fields, dict) and part in fields) or (isinstance(fields, list) and isinstance(part, int)):
            path.append(part)
            fields = fields[part]
    return ".".join(map(str, [*path, *location[-1:] * is_missing]))[:200]
