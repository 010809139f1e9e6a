"""What people decide. Each decision is one record on the compacted control topic, which every worker reads."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field, TypeAdapter, ValidationError

from straywatch.streams.alerts import derive_id
from straywatch.streams.codec import BadRecord, describe
from straywatch.streams.records import Id, Model, Name, Timestamp


class _Decision(Model):
    version: Literal[1] = 1
    at: Timestamp = Field(description="When it was decided.")
    note: Name = ""


class Trust(_Decision):
    """Chains that this Ed25519 key seals are trusted."""

    kind: Literal["trust"] = "trust"
    public_key: Id

    @property
    def key(self) -> str:
        return f"trust/{self.public_key}"


class Acknowledge(_Decision):
    """Somebody is on this incident. It holds until the incident resolves."""

    kind: Literal["acknowledge"] = "acknowledge"
    incident_id: Id

    @property
    def key(self) -> str:
        return f"acknowledge/{self.incident_id}"


class Silence(_Decision):
    """This incident pages nobody for a while. Its alerts still flow."""

    kind: Literal["silence"] = "silence"
    incident_id: Id
    until: Timestamp

    @property
    def key(self) -> str:
        return f"silence/{self.incident_id}"


class Expect(_Decision):
    """This pattern is normal: it raises no more alerts, and is learnt. Without an agent it holds for all."""

    kind: Literal["expect"] = "expect"
    detector: Id
    subject: str
    agent_id: Id | None = None

    @property
    def key(self) -> str:
        return expect_key(self.detector, self.subject, self.agent_id)


class Erase(_Decision):
    """This session's values must not be kept."""

    kind: Literal["erase"] = "erase"
    session_id: Id

    @property
    def key(self) -> str:
        return f"erase/{self.session_id}"


Decision: TypeAlias = Trust | Acknowledge | Silence | Expect | Erase
_DECISION: TypeAdapter[Decision] = TypeAdapter(Annotated[Decision, Field(discriminator="kind")])


def expect_key(detector: str, subject: str, agent_id: str | None) -> str:
    return f"expect/{derive_id(detector, subject, agent_id or '')}"


class Controls:
    """The decisions in force. A host keeps one up to date, and its stages read it."""

    def __init__(self) -> None:
        self.decisions: dict[str, Decision] = {}
        self.trusted_keys: set[str] = set()
        self.erased_sessions: set[str] = set()

    def apply(self, key: str, value: bytes | None) -> None:
        """Take one record of the control topic. No value withdraws the decision."""
        try:
            self.put(key, _DECISION.validate_json(value) if value else None)
        except ValidationError as error:
            raise BadRecord(describe(error)) from None

    def put(self, key: str, decision: Decision | None) -> None:
        match self.decisions.pop(key, None):
            case Trust(public_key=public_key):
                self.trusted_keys.discard(public_key)
            case Erase(session_id=session_id):
                self.erased_sessions.discard(session_id)
        match decision:
            case None:
                return
            case Trust(public_key=public_key):
                self.trusted_keys.add(public_key)
            case Erase(session_id=session_id):
                self.erased_sessions.add(session_id)
        self.decisions[key] = decision

    def expects(self, detector: str, subject: str, agent_id: str) -> bool:
        return any(expect_key(detector, subject, agent) in self.decisions for agent in (agent_id, None))
