"""Reads OTLP trace exports. It keeps no state: whatever needs a whole trace is left to the session stage."""

from straywatch.streams.otlp.reader import Export, read_request
from straywatch.streams.otlp.replies import encode_response, encode_status
from straywatch.streams.otlp.wire import BadRequest, UnsupportedType

__all__ = ["BadRequest", "Export", "UnsupportedType", "encode_response", "encode_status", "read_request"]
