"""Checks a finished answer with libraries that had no part in its grammar."""

import functools
import json
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

# A schema or a pattern can take exponential time to check. Real ones stay far below these limits.
_KEYWORDS, _KEYWORDS_PER_CHARACTER = 200_000, 20
_PATTERN_SECONDS = 1.0
# jsonschema would check other formats only if more packages were installed.
_FORMATS = ("date", "uuid", "ipv4", "ipv6", "email")


class _TooCostlyError(Exception):
    pass


def fault_in_json(text: str, schema: dict[str, Any]) -> str | None:
    """Says how the text breaks the schema, if it does."""
    import jsonschema

    remaining = _KEYWORDS + _KEYWORDS_PER_CHARACTER * len(text)

    def counted(check: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            nonlocal remaining
            if (remaining := remaining - 1) < 0:
                raise _TooCostlyError
            return check(*arguments)

        return run

    base = jsonschema.Draft202012Validator
    own = {"pattern": _pattern, "patternProperties": _pattern_properties, "multipleOf": _multiple_of}
    checks = {**base.VALIDATORS, **own, "additionalProperties": _additional_properties}
    validator = jsonschema.validators.extend(base, {name: counted(check) for name, check in checks.items()})
    try:
        instance = json.loads(text)
    except (ValueError, RecursionError) as error:
        return f"it is not JSON: {error}"
    try:
        # With a registry of its own, it fetches no $ref.
        checker = validator(schema, format_checker=jsonschema.FormatChecker(_FORMATS), registry=_no_references())
        fault = next(checker.iter_errors(instance), None)
    except (_TooCostlyError, TimeoutError, RecursionError):
        return "checking it against the schema takes too long"
    except Exception as error:  # A validator assumes that its schema is well formed, and llguidance is less strict.
        return f"it cannot be checked against the schema: {error!s:.200}"
    return None if fault is None else f"at {fault.json_path:.200}, {fault.message:.300}"


def fault_in_match(text: str, pattern: str) -> str | None:
    import regex

    try:
        is_match = _compiled(pattern).fullmatch(text, timeout=_PATTERN_SECONDS, concurrent=True)
    except (TimeoutError, regex.error) as error:
        return f"it cannot be checked against the regex: {error}"
    return None if is_match else "it does not match the regex"


def may_begin_with_a_line_break(pattern: str) -> bool:
    import regex

    try:
        return _compiled(pattern).fullmatch("\n", partial=True, timeout=_PATTERN_SECONDS) is not None
    except (TimeoutError, regex.error):
        return True


@functools.lru_cache(16)
def _compiled(pattern: str) -> Any:
    """Version 1 of the `regex` module has the nested classes of Rust's syntax. Only `\\x{...}` needs rewriting."""
    import regex

    spelled = regex.sub(r"\\[xuU]\{([0-9a-fA-F]{1,8})\}|\\.", lambda m: f"\\U{m[1]:0>8}" if m[1] else m[0], pattern)
    return regex.compile(spelled, regex.VERSION1, cache_pattern=False)


def _no_references() -> Any:
    import referencing

    return referencing.Registry()


def _finds(pattern: str, text: str) -> bool:
    """jsonschema uses `re`, which has no time limit and lacks classes such as `\\p{L}`."""
    return _compiled(pattern).search(text, timeout=_PATTERN_SECONDS, concurrent=True) is not None


def _fault(message: str) -> Exception:
    import jsonschema

    return jsonschema.ValidationError(message)


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[Exception]:
    if isinstance(instance, str) and not _finds(pattern, instance):
        yield _fault(f"{instance!r:.80} does not match {pattern!r:.80}")


def _pattern_properties(validator: Any, patterns: dict[str, Any], instance: Any, schema: Any) -> Iterator[Exception]:
    for key, value in instance.items() if isinstance(instance, dict) else ():
        for pattern, subschema in patterns.items():
            if _finds(pattern, key):
                yield from validator.descend(value, subschema, path=key)


def _additional_properties(validator: Any, subschema: Any, instance: Any, schema: Any) -> Iterator[Exception]:
    for key, value in instance.items() if isinstance(instance, dict) else ():
        patterns = schema.get("patternProperties", ())
        if key not in schema.get("properties", ()) and not any(_finds(pattern, key) for pattern in patterns):
            yield from validator.descend(value, subschema, path=key)


def _multiple_of(validator: Any, step: float, instance: Any, schema: Any) -> Iterator[Exception]:
    """JSON's numbers are decimal. In binary, 0.3 is no multiple of 0.1."""
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(step)):
        yield _fault(f"{instance!r:.80} is not a multiple of {step!r}")
