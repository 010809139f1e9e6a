"""How the primitives other than `ToolInvocation` read as steps. The SDK and the session stage share this."""

from typing import Any

from straywatch.streams.fields import Json
from straywatch.streams.steps import Kind


def as_step(primitive: str, data: Json) -> tuple[Kind, str, Any]:
    """The kind, name and detail of the step for a primitive's `data`."""
    match primitive:
        case "DecisionPoint":
            chosen = data.get("chosen") or ""
            return "decision", chosen, [option for option in data.get("candidates", ()) if option != chosen][:16]
        case "SubAgentSpawn":
            return "spawn", data.get("childAgentId") or "", data.get("depth")
        case "A2ASend":
            return "send", data.get("peerAgentId") or "", None
        case "A2AReceive":
            return "receive", data.get("peerAgentId") or "", None
        case "GoalDrift":
            return "goal", "", data.get("similarity")
        case "ConstraintCheck":
            return "constraint", data.get("constraint") or "", data.get("passed")
        case _:
            return "plan", "", data.get("revision")
