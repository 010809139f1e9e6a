"""The bodies that OTLP/HTTP answers with, in the encoding of the request."""

import orjson
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from straywatch.streams.otlp import wire
from straywatch.streams.otlp.reader import Export


def encode_response(export: Export, content_type: str) -> bytes:
    """The body of a 200. A message with no rejected spans is, by the protocol, a warning."""
    message = "; ".join(filter(None, [export.message, *export.warnings]))
    if wire.media_type(content_type) != wire.PROTOBUF:
        partial = {"rejectedSpans": str(export.rejected), "errorMessage": message}
        return orjson.dumps({"partialSuccess": partial} if message else {})
    response = ExportTraceServiceResponse()
    if message:
        response.partial_success.rejected_spans = export.rejected
        response.partial_success.error_message = message
    return response.SerializeToString()


def encode_status(message: str, content_type: str) -> bytes:
    """The body of a 4xx or 5xx: a `google.rpc.Status` with only its message set."""
    if wire.media_type(content_type) != wire.PROTOBUF:
        return orjson.dumps({"message": message})
    return Status(message=message).SerializeToString()  # A span's status has its message in the same field, 2.
