"""Hosts the pipeline over files, and sums up each session."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from straywatch.agents.config import Config
from straywatch.agents.pipeline import Pipeline
from straywatch.agents.session_stage import SessionStage
from straywatch.agents.stage import Context, Outputs
from straywatch.streams.alerts import Alert
from straywatch.streams.fields import Json
from straywatch.streams.files import Entry
from straywatch.streams.results import SessionVerdict, StepScore

_BATCH = 256
_MAX_LEAP_MS = 60_000
_MAX_CLOCKS = 20_000


class FileClock:
    """Time as the records tell it. Only a session's own progress moves it, so a sender whose clock is wrong cannot."""

    def __init__(self) -> None:
        self.now_ms = 1
        self._last: dict[str, tuple[float, int]] = {}

    def read(self, item: Any) -> None:
        if type(item) is not dict:
            return
        session_id, timestamp = item.get("sessionId"), item.get("timestamp")
        if type(session_id) is str and type(timestamp) is int:
            if last := self._last.get(session_id):
                self.now_ms = max(self.now_ms, last[1] + int(min(timestamp - last[0], _MAX_LEAP_MS)))
            elif len(self._last) > _MAX_CLOCKS:
                self._last.clear()
            self._last[session_id] = (timestamp, self.now_ms)


@dataclass(slots=True)
class Summary:
    """What became of one session."""

    session_id: str
    agent_id: str | None = None
    score: float = 0.0
    node_id: str | None = None
    alerts: list[Alert] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    errors: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    chain: str = "unchained"

    def as_json(self) -> Json:
        worst_first = sorted(self.alerts, key=lambda alert: -alert.anomaly_score)
        return {
            "sessionId": self.session_id,
            "agentId": self.agent_id,
            "score": self.score,
            "nodeId": self.node_id,
            "alerted": any(alert.severity != "notice" for alert in self.alerts),
            "reasons": [reason.model_dump() for alert in worst_first for reason in alert.reasons],
            "tools": self.tools,
            "errors": self.errors,
            "tokens": {"input": self.input_tokens, "output": self.output_tokens},
            "chain": self.chain,
        }


class Scan:
    """Memory follows the live state: a session is summed up as soon as the pipeline has forgotten it."""

    def __init__(self, config: Config) -> None:
        self._pipeline = Pipeline(Context(config, live=False))
        self._clock = FileClock()
        self._summaries: dict[str, Summary] = {}
        self._check_at = _MAX_CLOCKS

    def learn(self, entries: Iterable[Entry], on_problem: Callable[[int, str], None]) -> None:
        """Learn from these entries, and from nothing after them."""
        for _ in self._feed(entries, on_problem):
            pass
        self._pipeline.finish()
        self._pipeline.scoring.freeze()
        self._pipeline.stages[SessionStage.name] = SessionStage(self._pipeline.sessions.context)

    def score(self, entries: Iterable[Entry], on_problem: Callable[[int, str], None]) -> Iterator[Summary]:
        """Score one file. Its sessions may go on in the next, so some are left for `finish`."""
        for out in self._feed(entries, on_problem):
            self._sum_up(out)
            if len(self._summaries) > self._check_at:
                forgotten = [key for key in self._summaries if not self._pipeline.sessions.knows(key)]
                yield from map(self._summaries.pop, forgotten)
                self._check_at = len(self._summaries) + _MAX_CLOCKS

    def finish(self) -> Iterable[Summary]:
        self._sum_up(self._pipeline.finish())
        return self._summaries.values()

    def _feed(self, entries: Iterable[Entry], on_problem: Callable[[int, str], None]) -> Iterator[Outputs]:
        entries = iter(entries)
        while batch := list(islice(entries, _BATCH)):
            parsed, first = [entry for entry in batch if entry.error is None], self._pipeline.offset
            for entry in parsed:
                self._clock.read(entry.item)
            out = self._pipeline.feed([entry.item for entry in parsed], self._clock.now_ms)
            problems = [(entry.line, entry.error) for entry in batch if entry.error]
            problems += [(parsed[min(d.offset - first, len(parsed) - 1)].line, d.reason) for d in out.dead_letters]
            for line, cause in sorted(problems):
                on_problem(line, cause)
            for stage in self._pipeline.stages.values():
                stage.discard_changes()
            yield out

    def _summary(self, session_id: str) -> Summary:
        return self._summaries.get(session_id) or self._summaries.setdefault(session_id, Summary(session_id))

    def _sum_up(self, out: Outputs) -> None:
        for step in out.steps:
            if step.kind != "clock":
                summary = self._summary(step.session_id)
                summary.agent_id = summary.agent_id or step.agent_id
                summary.input_tokens += step.input_tokens
                summary.output_tokens += step.output_tokens
                if step.kind == "tool":
                    summary.tools.append(step.name)
                    summary.errors += step.error is not None
        for result in out.results:
            if type(result) is StepScore and result.score > (summary := self._summary(result.session_id)).score:
                summary.score, summary.node_id = result.score, result.node_id
            elif type(result) is SessionVerdict:
                summary = self._summary(result.session_id)
                summary.chain, summary.agent_id = result.chain, summary.agent_id or result.agent_id
        for alert in out.alerts:
            self._summary(alert.session_id).alerts.append(alert)
