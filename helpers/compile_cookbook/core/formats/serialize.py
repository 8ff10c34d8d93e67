"""Dataclasses as JSON files with a schema number, through pydantic."""

import json
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import PlainSerializer, TypeAdapter

from ..errors import UsageError

SCHEMA = 1
T = TypeVar("T")

# JSON has no infinity and no NaN, so they are written as "inf", "-inf" and "nan".
Number = Annotated[float, PlainSerializer(lambda x: x if math.isfinite(x) else str(x))]

adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def dumps(value: object, *, indent: int | None = 1, exclude: set[str] | None = None) -> str:
    data = adapter(type(value)).dump_python(value, exclude=exclude)
    return json.dumps({"schema": SCHEMA, **data}, indent=indent, allow_nan=False) + "\n"


def load(kind: type[T], path: str | Path, what: str, upgrade: Callable[[Any], Any] = dict) -> T:
    """Read a JSON file as a `kind`.

    `what` names that kind of file in an error. `upgrade` fills in what an older file lacks.
    """
    try:
        data = json.loads(Path(path).read_bytes())
        if (schema := data["schema"]) != SCHEMA:
            raise ValueError(f"it has schema {schema}, and this version reads {SCHEMA}")
        return adapter(kind).validate_python(upgrade(data))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} cannot be read as {what}: {error}") from error
