"""Detection of planted faults in the simulated fleet. Usage: faults.py [SEEDS]"""

import sys
from collections import Counter
from statistics import median

from straywatch.simulator.trial import Outcome, Trial

outcome = Outcome()
for seed in range(100, 100 + int(sys.argv[1] if len(sys.argv) > 1 else 20)):
    Trial(seed, outcome).run(rounds=3)

print("| Fault | Caught | Median delay, steps | Longest |\n|---|---|---|---|")
for fault, delays in sorted(outcome.delays.items()):
    caught = [delay for delay in delays if delay is not None]
    print(f"| `{fault}` | {len(caught)} of {len(delays)} | {median(caught or [0]):.0f} | {max(caught, default=0)} |")
alerting = len({alert.session_id for alert in outcome.false_alerts})
print(f"\n{alerting} of {outcome.clean_sessions:,} clean sessions alerted: {alerting / outcome.clean_sessions:.2%}")
print(dict(Counter(alert.detector for alert in outcome.false_alerts)))
