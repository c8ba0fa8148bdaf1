"""Out-of-distribution detection for a trained recogniser, by its class centroids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from actline.models.feature_groups import Floats, l2_normalize
from actline.runtime.cache import Arrays
from actline.tasks.prediction import sum_by_class

_MAX_GROUPS = 4000
_LOGITS_PER_COSINE, _LOGITS_PER_MARGIN = 90, 12


@dataclass(frozen=True)
class KnownRange:
    """A known clip is near one centre, and clearly nearer to it than to the average one.

    Nearness alone accepts scenery and titles, which are somewhat like every broad class.
    """

    centres: Floats  # [classes, D]
    floor: float  # of the cosine to the nearest centre
    min_lead: float  # of that cosine over the mean one; 0 disables the test

    @classmethod
    def fit(
        cls,
        clips: Floats,
        targets: NDArray[np.int64],
        groups: Sequence[str],
        validation_rows: NDArray[np.int64] | None,
    ) -> Self:
        """Each group is measured against the centres of the others.

        Training draws its own clips towards their centres, so only `validation_rows` count.
        """
        sums = sum_by_class(clips := l2_normalize(clips), targets)
        group_of = np.unique(groups, return_inverse=True)[1]
        similarities = []
        for group in np.unique(group_of if validation_rows is None else group_of[validation_rows])[
            :_MAX_GROUPS
        ]:
            members, others = group_of == group, sums.copy()
            np.subtract.at(others, targets[members], clips[members])
            has_others = np.isin(np.arange(len(sums)), targets[~members])
            # With a single group nothing remains, and no clip is then refused.
            centres = l2_normalize(others[has_others]) if has_others.any() else np.zeros_like(sums)
            similarities.append(_compute_similarities(clips[members], centres))
        nearest, margins = np.concatenate(similarities).T
        low, median = np.percentile(nearest, [5, 50])
        # New video strays further than validation_rows-out video of the same collection does.
        floor = low - 0.25 * (median - low) - 0.05 * (1 - median)
        # Classes that look alike, as from one camera, have almost no margin, so none is required.
        are_distinct = np.median(margins) > 0.75 * (1 - median)
        min_lead = min(np.percentile(margins, 3), np.median(margins) / 2) if are_distinct else 0
        return cls(l2_normalize(sums), float(floor), float(min_lead))

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        min_lead = arrays["min_lead"].item() if "min_lead" in arrays else 0  # Version 0.2 lacks it.
        return cls(arrays["centres"], arrays["floor"].item(), min_lead)

    def to_arrays(self) -> Arrays:
        """As a model directory stores them."""
        return {f"known.{name}": np.array(v, np.float32, ndmin=1) for name, v in vars(self).items()}

    def compute_presence(self, clip: Floats) -> float:
        """The log-odds that `clip` belongs to one of the classes."""
        ((nearest, margin),) = _compute_similarities(l2_normalize(clip)[None], self.centres)
        margin_logit = (
            _LOGITS_PER_MARGIN * (margin / self.min_lead - 1) if self.min_lead else np.inf
        )
        return float(min(_LOGITS_PER_COSINE * (nearest - self.floor), margin_logit))


def _compute_similarities(clips: Floats, centres: Floats) -> Floats:
    cosines = clips @ centres.T
    return np.column_stack([cosines.max(1), cosines.max(1) - cosines.mean(1)])
