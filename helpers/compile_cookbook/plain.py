"""Dataclasses as strict JSON values, and back."""

import math
from dataclasses import asdict, fields
from typing import Any, get_args


def to_plain(value: Any) -> Any:
    """A non-finite number becomes "inf", "-inf" or "nan"."""
    if hasattr(value, "__dataclass_fields__"):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def from_plain(annotation: Any, value: Any) -> Any:
    """The inverse of `to_plain`, led by the dataclasses' annotations."""
    arguments = get_args(annotation)
    if value is None:
        return None
    if hasattr(annotation, "__dataclass_fields__"):
        known = [item for item in fields(annotation) if item.name in value]
        return annotation(**{item.name: from_plain(item.type, value[item.name]) for item in known})
    if isinstance(value, list):
        return [from_plain(arguments[0], item) for item in value]
    if type(None) in arguments:
        return from_plain(arguments[0], value)
    return float(value) if annotation is float else value
