"""What every reader of settings shares: a key is honoured, or known to be harmless, or refused by name."""

import math
from collections.abc import Collection, Mapping
from typing import Any


def require(field: str, value: Any, supported: Any, expected: str) -> None:
    if not supported:
        raise ValueError(f"unsupported {field} {value!r:.80}; it must be {expected}")


def refuse_unknown(owner: str, settings: Mapping[str, Any], known: Collection[str]) -> None:
    """A null or an empty value asks for nothing, so it passes under any name."""
    for key, value in settings.items():
        if key not in known and value not in (None, [], {}):
            raise ValueError(f"unsupported {owner} setting {key!r:.80} = {value!r:.80}; it may change the result")


def refuse_switched_on(owner: str, settings: Mapping[str, Any], known: Collection[str]) -> None:
    """For makers that write a switch for each of their features, so that every release adds keys that are off."""
    refuse_unknown(owner, {key: value for key, value in settings.items() if not _is_off(value)}, known)


def _is_off(value: Any) -> bool:
    if isinstance(value, dict):
        return value.get("enabled") is False or all(map(_is_off, value.values()))
    return not value


def is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return (is_integer(value) and abs(value) < 1e38) or (isinstance(value, float) and math.isfinite(value))


def object_at(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns an empty dict if the field is absent, null or false."""
    value = fields.get(name)
    require(name, value, value is None or value is False or isinstance(value, dict), "a JSON object")
    return value or {}
