"""Checks values against users' schemas. What it reports holds paths and codes, and never a value or a message."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import orjson

from straywatch._plain import name
from straywatch._process import importing
from straywatch.streams.fields import Json

_MAX_ISSUES = 32
_MAX_KEYS = 64
_PLAIN_ONLY = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS


@dataclass(frozen=True)
class Issue:
    """One way in which a value fails its schema. The code is pydantic's, except that `missing` is `required`."""

    path: tuple[str | int, ...]
    code: str

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)) or 'the value'}: {self.code}"


class BoundaryError(Exception):
    """Something was turned away at a boundary. The message quotes no value."""

    def __init__(self, code: str, issues: tuple[Issue, ...] = ()) -> None:
        super().__init__(code, issues)
        self.code, self.issues = code, issues

    def __str__(self) -> str:
        return "; ".join([self.code, *map(str, self.issues)])


@lru_cache(maxsize=512)
def _adapter(schema: Any) -> Any:
    with importing():
        from pydantic import TypeAdapter

    return TypeAdapter(schema)


def check(schema: Any, value: Any, *, is_json: bool = False) -> tuple[Any, tuple[Issue, ...]]:
    """The validated value, or the issues. With no schema, anything passes as it is."""
    if schema is None:
        return value, ()
    adapter = _adapter(schema)
    from pydantic import ValidationError

    try:
        return adapter.validate_json(value) if is_json else adapter.validate_python(value), ()
    except ValidationError as error:
        found = error.errors(include_url=False, include_input=False, include_context=False)[:_MAX_ISSUES]
    return None, tuple(Issue(item["loc"], "required" if item["type"] == "missing" else item["type"]) for item in found)


def check_from_model(schema: Any, value: Any) -> tuple[Any, tuple[Issue, ...]]:
    """A model speaks JSON, so even a strict schema must take a date, an enum or a tuple in JSON's spelling."""
    if schema is not None:
        with suppress(orjson.JSONEncodeError):  # An adapter has already made an object of it.
            return check(schema, orjson.dumps(value, option=_PLAIN_ONLY), is_json=True)
    return check(schema, value)


@lru_cache(maxsize=512)
def _json_schema(schema: Any) -> Json:
    found: Json = _adapter(schema).json_schema()
    return found


def json_schema(schema: Any) -> Json:
    """A copy, because providers' adapters often edit it."""
    from copy import deepcopy

    return {"type": "object"} if schema is None else deepcopy(_json_schema(schema))


def argument_keys(value: Any) -> list[str]:
    keys = value if isinstance(value, Mapping) else getattr(type(value), "model_fields", ())
    return sorted(map(name, keys))[:_MAX_KEYS]


def plain_issues(issues: tuple[Issue, ...]) -> list[Json] | None:
    return [{"path": list(issue.path), "code": issue.code} for issue in issues] or None
