"""Conversion of distributions over bins to scores on the data set's scale."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]
DifficultyMode = Literal["multiplies", "adds", "unused"]
TOTAL = "score"  # name of the extra part that holds the total, if the others do not sum to it
_BIN_VARIANCE = 1 / 12  # variance of a uniform distribution over one bin


def decode_bins(distributions: NDArray[Any], decoding: str | None) -> FloatArray:
    """Map distributions [..., m] to fractional bin positions. Argmax ties take the lowest bin."""
    if decoding == "argmax":
        return np.asarray(distributions.argmax(-1), float)
    return np.asarray(distributions @ np.arange(distributions.shape[-1]), float)


@dataclass(frozen=True)
class ScoreRule:
    """Aggregates parts into a score. Diving has `trim=2` and `difficulty="multiplies"`."""

    trim: int = 0
    difficulty: DifficultyMode = "unused"
    gain: float = 1.0
    offset: float = 0.0

    def __call__(self, parts: FloatArray, difficulty: ArrayLike) -> FloatArray:
        total = np.sort(parts)[..., self.trim : parts.shape[-1] - self.trim].sum(-1)
        total = self.gain * total + self.offset
        if self.difficulty == "multiplies":
            return np.asarray(total * difficulty)
        return np.asarray(total + difficulty if self.difficulty == "adds" else total)

    def remove_difficulty(self, scores: FloatArray, difficulty: FloatArray) -> FloatArray:
        if self.difficulty == "multiplies":
            return scores / difficulty
        return scores - difficulty if self.difficulty == "adds" else scores


@dataclass(frozen=True)
class ScoreScale:
    """Each part has `bins` evenly spaced bins, from its `lows` to its `highs` value."""

    names: list[str]
    lows: list[float]
    highs: list[float]
    bins: int
    rule: ScoreRule

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return replace(cls(**values), rule=ScoreRule(**values["rule"]))

    @property
    def steps(self) -> FloatArray:
        return np.subtract(self.highs, self.lows) / (self.bins - 1)

    def to_bins(self, parts: FloatArray) -> FloatArray:
        return np.asarray((parts - self.lows) / self.steps)

    def from_bins(self, positions: FloatArray) -> FloatArray:
        return np.asarray(self.lows + positions * self.steps)

    def compute_score(self, positions: FloatArray, difficulty: ArrayLike) -> FloatArray:
        parts = self.from_bins(positions)
        return self.rule(parts[..., -1:] if self.names[-1] == TOTAL else parts, difficulty)

    def compute_spread(self, distributions: NDArray[Any], difficulty: ArrayLike) -> FloatArray:
        """Return the score change if each part of [..., J, m] shifts by its standard deviation."""
        means = decode_bins(distributions, "expectation")
        variances = (distributions * (np.arange(self.bins) - means[..., None]) ** 2).sum(-1)
        shifted = means + np.sqrt(variances + _BIN_VARIANCE)
        return np.abs(
            self.compute_score(shifted, difficulty) - self.compute_score(means, difficulty)
        )


@dataclass(frozen=True)
class Calibration:
    """Fitted on held-out predictions. `stretch` corrects their shrinkage toward the mean."""

    decoding: str
    centres: list[float]  # mean prediction per part, in bins
    true_centres: list[float]
    stretch: float
    half_width: float  # of the 90% interval, on the score's scale
    # `ScoreScale.compute_spread` at which `half_width` applies; None if constant
    spread: float | None = None

    def compute_half_widths(self, spreads: FloatArray) -> FloatArray:
        """Return the interval half-widths for `spreads` from `ScoreScale.compute_spread`."""
        return self.half_width * (spreads / self.spread if self.spread else np.ones_like(spreads))

    def decode_positions(self, distributions: NDArray[Any]) -> FloatArray:
        shifted = self.stretch * (decode_bins(distributions, self.decoding) - self.centres)
        return np.asarray(np.clip(shifted + self.true_centres, 0, distributions.shape[-1] - 1))
