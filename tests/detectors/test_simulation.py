from straywatch.simulator.faults import FAULTS
from straywatch.simulator.trial import Outcome, Trial


def test_every_planted_fault_is_caught_and_clean_sessions_seldom_alert():
    outcome = Outcome()
    Trial(1, outcome).run(rounds=1)
    assert outcome.delays.keys() > FAULTS.keys()
    assert [fault for fault, delays in outcome.delays.items() if None in delays] == []
    assert len({alert.session_id for alert in outcome.false_alerts}) <= 0.01 * outcome.clean_sessions
