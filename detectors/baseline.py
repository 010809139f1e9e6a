"""All that is known of one agent, and the detectors that judge its steps by it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from straywatch.detectors.base import WARM_UP_SESSIONS, Detector, Visit
from straywatch.detectors.change import Changes
from straywatch.detectors.failures import Failures
from straywatch.detectors.health import Latency, Size, Tokens
from straywatch.detectors.hijack import Hijack
from straywatch.detectors.paths import Paths
from straywatch.detectors.plugins import Plugin
from straywatch.detectors.runaway import MAY_BE_HABITS
from straywatch.detectors.scale import squash, to_score
from straywatch.detectors.silence import Abandoned, Pulse
from straywatch.detectors.spending import FanOut, TokenBurn
from straywatch.graph.bounds import prune
from straywatch.streams.steps import Finding, Kind, Step

_HABIT_SESSIONS = 3
_MAX_HABITS = 256


@dataclass
class Tally:
    """What an agent has done since it was first seen. Each step counts exactly once."""

    steps: int = 0
    sessions: int = 0
    calls: int = 0
    errors: int = 0
    tokens: float = 0.0
    """A float, so that absurd counts cannot outgrow what JSON holds."""
    alerts: int = 0


@dataclass
class Baseline:
    """Call `bind` on a new or restored one before anything else."""

    paths: Paths = field(default_factory=Paths)
    hijack: Hijack = field(default_factory=Hijack)
    latency: Latency = field(default_factory=Latency)
    tokens: Tokens = field(default_factory=Tokens)
    size: Size = field(default_factory=Size)
    failures: Failures = field(default_factory=Failures)
    burn: TokenBurn = field(default_factory=TokenBurn)
    fan_out: FanOut = field(default_factory=FanOut)
    abandoned: Abandoned = field(default_factory=Abandoned)
    plugins: dict[str, Plugin] = field(default_factory=dict)

    changes: Changes = field(default_factory=Changes)
    pulse: Pulse = field(default_factory=Pulse)
    tally: Tally = field(default_factory=Tally)
    habits: dict[str, int] = field(default_factory=dict)
    """How many warm-up sessions showed each pattern that may be a habit."""
    clean_sessions: int = 0
    last_session_id: str = ""
    sessions_at_last_alert: int = 0
    digest_key_ids: list[str] = field(default_factory=list)
    """The last few. More than one means that this agent's senders do not share a digest key."""

    def bind(self, plugins: Mapping[str, Callable[[], Any]]) -> None:
        self._plugins = plugins
        self._detectors: tuple[Detector, ...] = (
            *(self.hijack, self.paths, self.latency, self.tokens, self.size),
            *(self.failures, self.burn, self.fan_out, self.abandoned),
        )
        self._by_kind = {kind: [d for d in self._detectors if kind in d.kinds] for kind in get_args(Kind)}
        self.plugins = {name: self.plugins.get(name) or Plugin() for name in plugins}
        for name, plugin in self.plugins.items():
            plugin.bind(name, plugins[name])

    @property
    def is_warm(self) -> bool:
        return self.paths.graph.sessions >= WARM_UP_SESSIONS

    def adapts(self, detector: str) -> bool:
        """Whether what this detector keeps flagging may in the end be taken as normal. No attack or outage may."""
        return detector not in (Hijack.name, Failures.name) and any(detector == known.name for known in self._detectors)

    def is_habit(self, detector: str, pattern: str, step: Step, visit: Visit) -> bool:
        """Whether the baseline excuses a finding that was made without one."""
        if detector == Hijack.name:
            return step.detail is not None and self.hijack.is_routine(step, visit)
        if detector not in MAY_BE_HABITS:
            return False
        if pattern not in visit.alerted and (not self.is_warm or self.changes.is_settling(visit.version)):
            prune(self.habits, _MAX_HABITS, float)
            self.habits[pattern] = self.habits.get(pattern, 0) + 1
        return self.habits.get(pattern, 0) > _HABIT_SESSIONS

    def begin(self, visit: Visit, goal: list[str], digest_key_id: str | None) -> None:
        visit.started, visit.goal, visit.goal_weights = True, goal, self.hijack.habits.weigh(goal)
        visit.goal_is_new = not all(map(self.hijack.habits.words.__contains__, goal))
        if digest_key_id and digest_key_id not in self.digest_key_ids:
            self.digest_key_ids = [*self.digest_key_ids[-7:], digest_key_id]

    def score(self, step: Step, visit: Visit, lowest_threshold: float, findings: list[Finding]) -> float:
        """Add what may alert to `findings`, return the highest of the other scores, and add the step to the visit."""
        kind, graph, path = step.kind, self.paths.graph, visit.path
        if kind != "end":
            visit.label = f"{kind}:{step.name}"
            visit.along = graph.walk(None if kind == "model" else path[-1], visit.label)
            visit.steps.append(step)
        highest = 0.0
        for detector in self._by_kind[kind]:
            if rarity := detector.score(step, visit):
                if self.changes.settling and self.changes.is_settling(visit.version) and detector is not self.failures:
                    rarity = squash(rarity)  # A deploy may change anything, but should not break a tool.
                if (score := to_score(rarity)) >= lowest_threshold:
                    findings.append(detector.explain(step, visit, score))
                elif score > highest:
                    highest = score
        for option in step.detail if kind == "decision" else ():
            graph.pass_over(path[-1], f"decision:{option}")
        if kind != "model" and kind != "end":
            path.append(visit.label)
        return highest

    def learn(self, visit: Visit) -> None:
        visit.clean_before, self.clean_sessions = self.clean_sessions, 0 if visit.flagged else self.clean_sessions + 1
        for detector in self._detectors:
            detector.learn(visit)

    def start_afresh(self) -> None:
        """After a change, the old levels would hold the new normal back. Habits are only added to, so they stay."""
        self.latency, self.tokens, self.size = Latency(), Tokens(), Size()
        self.burn, self.fan_out = TokenBurn(), FanOut()
        self.hijack.start_afresh()
        self.bind(self._plugins)

    def summary(self) -> dict[str, Any]:
        learnt = int(self.paths.graph.sessions)
        return {
            "totals": vars(self.tally).copy(),
            "warmUp": {"sessions": min(learnt, WARM_UP_SESSIONS), "needed": WARM_UP_SESSIONS},
            "warmingUp": not self.is_warm or bool(self.changes.settling),
            "versions": self.changes.versions.copy(),
            "digestKeyIds": self.digest_key_ids.copy(),
            "lastArrivedAt": self.pulse.last_ms,
            "usualLatencyMs": self.latency.usual_values(),
            "graph": self.paths.graph.as_json(),
        }
