"""Tells a record's values from the rest of it."""

from typing import Any, get_args

import orjson

from straywatch.streams.fields import VALUE_FIELDS, Json
from straywatch.streams.records import Chained, Details, Model, Record
from straywatch.streams.scrub import may_hold_secret, scrub
from straywatch.streams.spans import Span


def _fields(*models: type[Model]) -> frozenset[str]:
    return frozenset(field.alias or name for model in models for name, field in model.model_fields.items())


_PLAIN = (_fields(*get_args(Record), Span) - VALUE_FIELDS) | {"schemaVersion", "invariance"}
_PLAIN_DETAILS = _fields(Details)
_CHAIN = _fields(Chained)


def split(record: Json) -> tuple[Json, Json | None]:
    """The record without its values, and its values. `join` puts them together again.

    In a chained record the values are those that its hash leaves out. In any other, each field that we do not know
    counts as a value too.
    """
    names: Any
    if record.get("producer"):
        if not (names := VALUE_FIELDS.intersection(record)):
            return record, None
        if "valuesHash" not in record:
            names |= _CHAIN.intersection(record)  # The hash covers these values, and cannot be checked without them.
    else:
        names = record.keys() - _PLAIN
        if type(data := record.get("data")) is dict and not data.keys() <= _PLAIN_DETAILS:
            body, values = _part(record, names)
            body["data"], values["data"] = _part(data, data.keys() - _PLAIN_DETAILS)[0], data
            return body, values
    return _part(record, names) if names else (record, None)


def join(body: Json, values: Json | None) -> Json:
    return body | values if values else body


def is_opted_in(record: Json) -> bool:
    """Whether the sender bound these values into its chain, which the SDK does only when it is told to capture them."""
    return "valuesHash" in record and bool(record.get("producer"))


def without_secrets(record: Json) -> Json:
    """Scrub a record. Changing what a hash covers would look like tampering, so those values, or that hash, go."""
    body, values = split(record)
    if not values or not may_hold_secret(orjson.dumps(values).decode()) or (clean := scrub(values)) == values:
        return record
    if is_opted_in(record):
        return body
    return body | {name: value for name, value in clean.items() if name not in _CHAIN}


def _part(record: Json, names: Any) -> tuple[Json, Json]:
    body = record.copy()
    return body, {name: body.pop(name) for name in names}
