import gzip
import json
import os
import subprocess
import sys

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from support.server import Clock, serving
from support.waiting import eventually

PROTOBUF, JSON = "application/x-protobuf", "application/json"
TRACE = "ab" * 16

LOOPING_AGENT = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
Agent.instrument_all()

def stubborn(messages, info):
    return ModelResponse([TextPart("I give up") if len(messages) > 20 else ToolCallPart("tides", {"port": "Oban"})])

agent = Agent(FunctionModel(stubborn), name="harbour-master")

@agent.tool_plain
def tides(port: str) -> str:
    return "no table for this port"

agent.run_sync("When is high tide?")
"""


def span(number, parent, start_s, attributes):
    values = [{"key": k, "value": {"intValue" if type(v) is int else "stringValue": v}} for k, v in attributes.items()]
    start_ns = (1_800_000_000 + start_s) * 10**9
    return {
        "traceId": TRACE,
        "spanId": f"{number + 0xA0:016x}",
        "parentSpanId": f"{parent + 0xA0:016x}" if parent else "",
        "name": "step",
        "startTimeUnixNano": str(start_ns),
        "endTimeUnixNano": str(start_ns + 10**9 * (1 if parent else 4)),
        "attributes": values,
    }


def run():
    """An agent's spans in the order that they end. Only the last has its name, and that one repeats the tokens."""
    tokens = {"gen_ai.usage.input_tokens": 50, "gen_ai.usage.output_tokens": 5}
    named = {"gen_ai.agent.name": "planner", "gen_ai.conversation.id": "chat-1"}
    return [
        span(2, 1, 0, {"gen_ai.operation.name": "chat", "gen_ai.request.model": "small", **tokens}),
        span(3, 1, 1, {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "tides"}),
        span(4, 1, 2, {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "ferries"}),
        span(1, 0, 0, {"gen_ai.operation.name": "invoke_agent", **named, **tokens}),
    ]


def as_json(spans):
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "service"}}]}
    return json.dumps({"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": spans}]}]}).encode()


def as_protobuf(spans):
    ids = ("traceId", "spanId", "parentSpanId")
    bare = [{key: value for key, value in one.items() if key not in ids} for one in spans]
    request = json_format.Parse(as_json(bare), ExportTraceServiceRequest())
    for message, one in zip(request.resource_spans[0].scope_spans[0].spans, spans, strict=True):
        message.trace_id, message.span_id, message.parent_span_id = (bytes.fromhex(one[key]) for key in ids)
    return request.SerializeToString()


def export(api, body, content_type=JSON, **headers):
    return api.post("/traces", content=body, headers={"Content-Type": content_type, **headers})


def reading(api):
    session = api.read(f"/sessions/{TRACE}")
    return [session[k] for k in ("agentId", "conversationId", "events", "tools", "inputTokens", "outputTokens")]


EXPECTED = ["planner", "chat-1", 4, ["ferries", "tides"], 50, 5]


def test_a_real_agent_with_the_stock_exporter_gets_its_loop_alert(api):
    environment = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": api.url, "NO_PROXY": "127.0.0.1"}

    subprocess.run([sys.executable, "-c", LOOPING_AGENT], env=environment, check=True)

    (alert,) = eventually(lambda: api.items("/alerts"))
    assert (alert["agentId"], alert["subject"], alert["severity"]) == ("harbour-master", "tides", "critical")


def test_every_encoding_of_a_trace_is_the_same_trace(api):
    upper = [one | {key: one[key].upper() for key in ("traceId", "spanId", "parentSpanId")} for one in run()]

    first = export(api, as_protobuf(run()), PROTOBUF)
    assert (first.status_code, first.headers["Content-Type"], first.content) == (200, PROTOBUF, b"")
    assert reading(api) == EXPECTED
    second = export(api, gzip.compress(as_json(upper)), f"{JSON}; charset=utf-8", **{"Content-Encoding": "gzip"})
    assert (second.status_code, second.headers["Content-Type"], second.json()) == (200, JSON, {})
    assert reading(api) == EXPECTED
    assert len(api.items("/sessions")) == 1


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0], [1, 1, 0, 3, 0, 2, 3]])
def test_a_trace_in_parts_is_shown_at_once_and_repaired_later(tmp_path, order):
    with serving(tmp_path, clock=(clock := Clock())) as api:
        for index in order:
            export(api, as_json([run()[index]])).raise_for_status()
            assert len(api.items("/sessions")) == 1
        clock.ahead_ms += 600_000

        eventually(lambda: reading(api) == EXPECTED)

        assert [agent["agentId"] for agent in api.items("/agents")] == ["planner"]


def test_plain_web_traffic_is_no_session(api):
    export(api, as_json([span(1, 0, 0, {"http.request.method": "GET"})])).raise_for_status()

    assert api.items("/sessions") == api.items("/agents") == []


def test_a_bad_span_is_a_partial_success(api):
    spans = [*run(), run()[0] | {"traceId": "00" * 16}]

    partial = ExportTraceServiceResponse.FromString(export(api, as_protobuf(spans), PROTOBUF).content).partial_success

    assert partial.rejected_spans == 1
    assert "traceId" in partial.error_message
    assert reading(api) == EXPECTED


def test_an_empty_request_succeeds(api):
    assert export(api, b"", PROTOBUF).status_code == export(api, b"{}").status_code == 200


def test_a_small_body_cannot_ask_for_endless_work(api):
    reply = export(api, gzip.compress(b"\x0a\x00" * 30_000_000, 1), PROTOBUF, **{"Content-Encoding": "gzip"})

    assert (reply.status_code, b"at most" in reply.content) == (400, True)


def test_failures_are_a_status_in_the_type_that_was_received(api):
    in_json, in_protobuf = export(api, b"{"), export(api, b"\x0a\x7f", PROTOBUF)
    foreign = export(api, b"", PROTOBUF, Origin="https://other.example")

    assert (in_json.status_code, "JSON" in in_json.json()["message"]) == (400, True)
    assert (in_protobuf.status_code, in_protobuf.headers["Content-Type"]) == (400, PROTOBUF)
    assert b"cut short" in in_protobuf.content
    assert (foreign.status_code, foreign.headers["Content-Type"]) == (403, PROTOBUF)
    assert export(api, b"", "text/plain").status_code == 415
