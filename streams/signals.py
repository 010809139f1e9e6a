"""What a tool call's values showed, in a form that holds none of them."""

from typing import Annotated, TypeAlias

from pydantic import Field

from straywatch.streams.fields import MAX_NAME_CHARS

_Name: TypeAlias = Annotated[str, Field(max_length=MAX_NAME_CHARS)]
_Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]

Signals: TypeAlias = Annotated[list[tuple[_Name, _Name, _Share]], Field(max_length=16)]
