"""Edits and forgeries alert. Gaps and cut tails are only reported, because crashes cause them too."""

from typing import Literal

from straywatch.streams.findings import Finding

_MESSAGES = {
    "edited": "a record of this session was changed after it was written: it does not match its hash chain",
    "forged": "a seal on this session's hash chain was not made by the key that the chain names",
}


def finding(fault: Literal["edited", "forged"]) -> Finding:
    return Finding(detector="chain", subject=fault, score=0.99, hard=True, evidence=[{"message": _MESSAGES[fault]}])
