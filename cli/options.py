"""Options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

INPUT_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)


def broker(*, required: bool = True) -> Callable[[_Command], _Command]:
    return click.option(
        "--broker",
        metavar="HOST:PORT",
        envvar="STRAYWATCH_BROKER",
        show_envvar=True,
        required=required,
        help="Kafka's address. TLS, SASL and the topic prefix come from STRAYWATCH_* variables.",
    )


output_format = click.option(
    "--format", "output_format", type=click.Choice(["text", "jsonl"], case_sensitive=False), default="text"
)
config = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    envvar="STRAYWATCH_CONFIG",
    show_envvar=True,
    help="A TOML file of thresholds, exemptions, limits and detectors.",
)
