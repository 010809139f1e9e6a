"""The published JSON Schema of everything that users write to, or read from, a topic."""

from typing import Any, get_args

from pydantic.json_schema import models_json_schema

from straywatch.streams.alerts import Alert, DeadLetter
from straywatch.streams.control import Decision
from straywatch.streams.incidents import Incident
from straywatch.streams.records import Record


def json_schema() -> dict[str, Any]:
    """A document is valid if it is a record that a sender may write. The other records are under `$defs`."""
    inputs = get_args(Record)
    models = (*inputs, Alert, Incident, DeadLetter, *get_args(Decision))
    references, schema = models_json_schema([(model, "validation") for model in models], title="Straywatch records")
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "anyOf": [references[model, "validation"] for model in inputs],
        **schema,
    }
