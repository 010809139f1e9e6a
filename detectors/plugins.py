"""Runs a user's own detector, or any River anomaly model, beside the built-in ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import isfinite, log1p
from typing import Any, Protocol

import orjson

from straywatch.detectors.base import Visit
from straywatch.detectors.calibration import Calibration
from straywatch.detectors.scale import to_score
from straywatch.streams.steps import Finding, Step

WINDOW = 1000

_SETTLED_INPUTS = 20  # A model's first scores can be wild, and would set the bar out of reach.


class Model(Protocol):
    """River's interface. A model must be seeded, and must not change in `score_one`.

    It may also have `features(step)`, which returns plain data or None to skip the step; `explain(x)`, which returns
    the reason; and `calibrated = True`, if its scores are already on Straywatch's scale.
    """

    def score_one(self, x: Any) -> float: ...

    def learn_one(self, x: Any) -> None: ...


def default_features(step: Step) -> dict[str, float] | None:
    """A call's costs, each on a log scale from 0 to 1, which is the range that `HalfSpaceTrees` expects."""
    if step.kind not in ("tool", "model"):
        return None
    sizes = {"duration": step.duration_ms, "tokens": step.input_tokens + step.output_tokens, "size": step.output_size}
    scaled = {name: min(log1p(max(value or 0, 0)) / 16, 1.0) for name, value in sizes.items()}
    return scaled | {"error": float(step.error is not None), "model": float(step.kind == "model")}


@dataclass
class Plugin:
    """One agent's model. It is always what its `inputs` would make of a new one, so only they are checkpointed."""

    inputs: list[Any] = field(default_factory=list)
    calibration: Calibration = field(default_factory=Calibration)

    def bind(self, name: str, make: Callable[[], Model]) -> None:
        # orjson leaves out attributes that start with an underscore.
        self._name, self._make, self._model = name, make, make()
        self._features = getattr(self._model, "features", default_features)
        for x in self.inputs:
            self._model.learn_one(x)

    def judge(self, step: Step, visit: Visit) -> Finding | None:
        if (x := self._features(step)) is None or not isfinite(raw := float(self._model.score_one(x))):
            return None
        key = f"plugin {self._name}"
        visit.notes[key] = max(raw, visit.notes.get(key, 0.0))
        if raw <= 0:
            return None
        calibrated = getattr(self._model, "calibrated", False)
        score = min(raw, 1.0) if calibrated else to_score(self.calibration.rarity(raw, 0.0))
        explain = getattr(self._model, "explain", None)
        message = str(explain(x))[:500] if explain else f"`{step.name}` scored {raw:.3g}, which few sessions reach"
        return Finding(detector=self._name, subject=step.name, score=score, evidence=[{"message": message}])

    def learn(self, visit: Visit) -> None:
        peak = visit.notes.get(f"plugin {self._name}")
        if peak is not None and len(self.inputs) >= _SETTLED_INPUTS:
            self.calibration.learn(peak, visit)
        for step in () if visit.flagged else visit.steps:
            if (x := self._features(step)) is not None:
                x = orjson.loads(orjson.dumps(x))  # As a restored model will see it.
                self._model.learn_one(x)
                self.inputs.append(x)
        if len(self.inputs) >= 2 * WINDOW:
            del self.inputs[:-WINDOW]
            self.bind(self._name, self._make)
