"""Incidents, and what people decide about them."""

from typing import Annotated

from fastapi import APIRouter, Path, Query
from pydantic import Field

from straywatch.keys import PUBLIC_KEY
from straywatch.server.api.common import Cursor, Limit, Time, found
from straywatch.server.guard import requires
from straywatch.server.hub import Hub, TheHub
from straywatch.server.view import decisions, incidents
from straywatch.server.view.shapes import IncidentDetail, Page, Shape
from straywatch.streams.alerts import Severity
from straywatch.streams.control import Acknowledge, Decision, Erase, Expect, Silence, Trust
from straywatch.streams.incidents import Incident
from straywatch.streams.records import Id, Name

# FastAPI reads a declared body before it checks the key.
router = APIRouter(tags=["Incidents"], dependencies=[requires("read")], max_body_size=16 * 1024)
admin = APIRouter(tags=["Administration"], dependencies=[requires("admin")])

_AgentId = Annotated[Id | None, Query(alias="agentId")]


class Noted(Shape):
    note: Name = ""


class SilenceRequest(Noted):
    minutes: float = Field(60, gt=0, le=366 * 24 * 60)


class ExpectRequest(Noted):
    agent_id: Id | None = Field(None, description="Left out, the pattern is normal for every agent.")


@router.get("/incidents")
def list_incidents(
    hub: TheHub,
    is_open: Annotated[bool | None, Query(alias="open")] = None,
    agent_id: _AgentId = None,
    severity: Severity | None = None,
    q: str | None = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Page[Incident]:
    """One entry an episode: open ones first, and among them those that page."""
    with hub.store.reading() as db:
        return incidents.list_incidents(
            db, limit, cursor or 0, is_open=is_open, agent_id=agent_id, severity=severity, text=q
        )


@router.get("/incidents/{incident_id:id}")
def get_incident(hub: TheHub, incident_id: str, episode: Time = None, at: Time = None) -> IncidentDetail:
    """The `episode` that is named, or the one that holds an alert that arrived `at` that time, or else the latest."""
    with hub.store.reading() as db:
        if at and not episode:
            episode = incidents.episode_of(db, incident_id, at)
        return found(incidents.get_incident(db, incident_id, episode), "incident")


@router.post("/incidents/{incident_id:id}/acknowledge")
async def acknowledge(hub: TheHub, incident_id: str, request: Noted | None = None) -> Acknowledge:
    """Say that somebody is on it, until it resolves."""
    incident = await _incident(hub, incident_id)
    at = max(hub.settings.clock(), incident.episode)  # The brokers' clock may be ahead of ours.
    await hub.backend.decide(decision := Acknowledge(incident_id=incident_id, at=at, note=(request or Noted()).note))
    return decision


@router.delete("/incidents/{incident_id:id}/acknowledge", status_code=204)
async def unacknowledge(hub: TheHub, incident_id: Id) -> None:
    await hub.backend.decide(Acknowledge(incident_id=incident_id, at=0), withdraw=True)


@router.post("/incidents/{incident_id:id}/silence")
async def silence(hub: TheHub, incident_id: str, request: SilenceRequest | None = None) -> Silence:
    """Stop it paging for a while. Its alerts still flow."""
    await _incident(hub, incident_id)
    request, now_ms = request or SilenceRequest(), hub.settings.clock()
    until = now_ms + round(request.minutes * 60_000)
    await hub.backend.decide(decision := Silence(incident_id=incident_id, at=now_ms, until=until, note=request.note))
    return decision


@router.delete("/incidents/{incident_id:id}/silence", status_code=204)
async def unsilence(hub: TheHub, incident_id: Id) -> None:
    await hub.backend.decide(Silence(incident_id=incident_id, at=0, until=0), withdraw=True)


@router.post("/incidents/{incident_id:id}/expect")
async def expect(hub: TheHub, incident_id: str, request: ExpectRequest | None = None) -> Expect:
    """Take its pattern as normal: it raises no more alerts, and is learnt."""
    await hub.backend.decide(decision := await _expectation(hub, incident_id, request or ExpectRequest()))
    return decision


@router.delete("/incidents/{incident_id:id}/expect", status_code=204)
async def unexpect(hub: TheHub, incident_id: str, agent_id: _AgentId = None) -> None:
    await hub.backend.decide(await _expectation(hub, incident_id, ExpectRequest(agent_id=agent_id)), withdraw=True)


@router.get("/decisions")
def list_decisions(hub: TheHub) -> dict[str, Decision]:
    """The acknowledgements, silences, expectations and trusted keys, by key."""
    with hub.store.reading() as db:
        return {decision.key: decision for decision in decisions.standing(db)}


@router.delete("/decisions/expect/{key:id}", status_code=204)
async def withdraw_expectation(hub: TheHub, key: str) -> None:
    """For an expectation that has outlived its incident."""
    standing = {decision.key: decision for decision in await hub.store.read(decisions.standing)}
    await hub.backend.decide(found(standing.get(f"expect/{key}"), "decision"), withdraw=True)


@admin.delete("/sessions/{session_id:id}/values", status_code=204)
async def erase_values(hub: TheHub, session_id: Id) -> None:
    """Erase a session's values, and any that come later. Its chains still verify. This cannot be undone."""
    await hub.backend.decide(Erase(session_id=session_id, at=hub.settings.clock()))
    await hub.store.wipe_log()


@admin.put("/trusted-keys/{public_key:id}", status_code=204)
async def trust(hub: TheHub, public_key: Annotated[str, Path(pattern=f"^{PUBLIC_KEY.pattern}$")]) -> None:
    """Trust the chains that this Ed25519 key seals."""
    await hub.backend.decide(Trust(public_key=public_key, at=hub.settings.clock()))


@admin.delete("/trusted-keys/{public_key:id}", status_code=204)
async def distrust(hub: TheHub, public_key: Id) -> None:
    await hub.backend.decide(Trust(public_key=public_key, at=0), withdraw=True)


async def _incident(hub: Hub, incident_id: str) -> Incident:
    return found(await hub.store.read(lambda db: incidents.get_incident(db, incident_id)), "incident").incident


async def _expectation(hub: Hub, incident_id: str, request: ExpectRequest) -> Expect:
    incident = await _incident(hub, incident_id)
    return Expect(detector=incident.detector, subject=incident.subject, at=hub.settings.clock(), **dict(request))
