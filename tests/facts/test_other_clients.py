"""Another client's records: ids on model calls only, every node entered, and no trace for an accepted input."""

import pytest

from support.facts import DAY, MINUTE, Fleet, fact, trace

STARTED = fact(1, "RUN_STARTED")


def node(type, name, at=1000, **fields):
    return trace(type, runId="r", nodeId=name, timestamp=at, **fields)


def reason(type, name, at=1000, call="c"):
    source = {"kind": "reason", "runId": "r", "nodeId": name}
    return trace(type, callId=call, model="m", phase="initial", source=source, timestamp=at)


def found_with_either_late(traces, facts, then=0):
    first = Fleet().send(*traces).wait(10 * MINUTE).send(*facts).wait(then).found
    assert Fleet().send(*facts).wait(10 * MINUTE).send(*traces).wait(then).found == first
    return first


def test_a_capability_whose_retry_succeeds_is_no_false_success():
    failure = ["node.entered", "capability.dispatched", "capability.failed", "node.failed"]
    success = ["node.entered", "capability.dispatched", "capability.completed", "node.completed"]
    traces = [node(type, "pay", at) for at, type in enumerate(failure + success)]
    facts = STARTED, fact(2, "CAPABILITY_FAILED", "pay"), fact(3, "CAPABILITY_COMPLETED", "pay")
    assert found_with_either_late(traces, [*facts, fact(4, "RUN_COMPLETED")], DAY) == []


def test_a_reason_node_whose_model_call_failed_does_not_hang():
    traces = node("node.entered", "judge"), reason("llm.call.started", "judge"), reason("llm.call.failed", "judge")
    assert found_with_either_late(traces, [STARTED, fact(2, "REASON_FAILED", "judge")], 10 * MINUTE) == []


def test_a_model_call_that_names_its_node_only_as_its_source_is_compared():
    facts = STARTED, fact(2, "REASON_FAILED", "judge"), fact(3, "RUN_FAILED")
    traces = reason("llm.call.started", "judge"), reason("llm.call.completed", "judge")
    assert found_with_either_late(traces, facts) == [("false-success", "judge")]


def test_a_nodes_fact_ends_all_that_the_attempt_opened_while_the_closing_traces_are_late():
    fleet = Fleet().send(STARTED, node("node.entered", "judge"), reason("llm.call.started", "judge"))
    assert fleet.send(fact(2, "REASON_COMPLETED", "judge", timestamp=2000)).wait(10 * MINUTE).found == []


def test_a_late_fact_of_an_earlier_attempt_does_not_hide_a_hung_retry():
    traces = node("node.entered", "pay", 1), node("node.failed", "pay", 2), node("node.entered", "pay", 3)
    fleet = Fleet().send(*traces).send(STARTED, fact(2, "STEP_FAILED", "pay", timestamp=2))
    assert fleet.wait(10 * MINUTE).found == [("hung-call", "pay")]


def test_the_receipt_of_an_accepted_input_is_not_taken_for_that_of_a_later_rejection():
    traces = node("wait.input.received", "name", revision=2), node("node.completed", "name")
    rejected = trace("agent.action.rejected", runId="r", code="WAIT_INPUT_INVALID", revision=4)
    facts = STARTED, fact(2, "WAIT_STARTED", "name"), fact(3, "WAIT_COMPLETED"), fact(4, "WAIT_STARTED", "phone")
    assert found_with_either_late([*traces, rejected], facts) == []


@pytest.mark.parametrize(("corrected", "found"), [(True, []), (False, [("rejections", "ask")])])
def test_inputs_that_are_each_corrected_are_no_burst(corrected, found):
    attempt = ["wait.input.received", "wait.input.rejected"] + ["wait.input.received"] * corrected
    assert Fleet().send(*(node(type, "ask", at) for at, type in enumerate(attempt * 8))).found == found


def test_a_rejection_that_the_wait_and_the_action_both_report_counts_once():
    def reject(at):
        kinds = "wait.input.rejected", "agent.action.rejected"
        return [node(kind, "ask", at, code="WAIT_INPUT_INVALID") for kind in kinds]

    fleet = Fleet().send(*(record for at in range(4) for record in reject(at)))
    assert fleet.found == []
    assert fleet.send(*reject(4)).found == [("rejections", "ask")]


def test_a_rejection_that_allows_no_recovery_does_not_excuse_a_later_extra_one():
    def call(phase, name):
        return [trace(type, callId=name, phase=phase, model="m") for type in ("llm.call.started", "llm.call.completed")]

    fleet = Fleet().send(*call("initial", "a"), trace("agent.action.rejected", code="ACTION_NOT_AUTHORIZED"))
    fleet.send(*call("initial", "b"), trace("agent.action.rejected", code="WAIT_INPUT_INVALID"))
    assert fleet.send(*call("rejection_recovery", "c")).found == []
    assert fleet.send(*call("rejection_recovery", "d")).found == [("extra-recovery", "m")]


@pytest.mark.parametrize("ending", [[], [fact(3, "RUN_FAILED", callId="end")]])
@pytest.mark.parametrize(("ids", "blamed"), [({}, "pay"), ({"callId": "attempt"}, "attempt")])
def test_a_false_success_points_at_the_step_that_failed(ending, ids, blamed):
    fleet = Fleet().send(node("node.completed", "pay"), STARTED, fact(2, "STEP_FAILED", "pay", **ids), *ending)
    assert [alert.node_id for alert in fleet.wait(20 * MINUTE).alerts] == [blamed]
