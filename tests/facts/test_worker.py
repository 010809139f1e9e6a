"""The SDK, real Kafka and a real worker, on the wall clock."""

import contextvars

from straywatch.streams.topics import Topic
from support.sdk import Clock, Recorder
from support.waiting import eventually
from support.workers import Worker, consume


def test_a_hung_tool_and_a_dead_run_alert_with_no_further_event_and_a_wait_does_not(cluster, tmp_path):
    (config := tmp_path / "config.toml").write_text("[timeouts]\nhung_call_s = 2\nstalled_run_s = 2\n")
    with Recorder(broker=cluster.broker, clock=(clock := Clock())) as app:
        app.sw.workflow("refund", agent_id="waits").wait("approve")
        paused = app.sw.session("pauses")
        app.sw.record("wait.started", session=paused)
        for session in paused, app.sw.session("hangs"):
            contextvars.copy_context().run(app.sw.trace("ask", session=session).__enter__)
        app.sw.workflow("refund", agent_id="dies").step("look", dict)
        clock.now += 11
        assert app.sw.flush(60)

    def found():
        return {(alert["agentId"], alert["detector"], alert["subject"]) for alert in consume(cluster, Topic.ANOMALIES)}

    with Worker.on(cluster, tmp_path / "log", "--config", config):
        eventually(lambda: len(found()) >= 2, timeout=120, every=0.5)
    assert found() == {("hangs", "hung-call", "ask"), ("dies", "stalled-run", "look")}
