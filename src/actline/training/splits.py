"""Train and validation splits that keep groups whole. scikit-learn is imported lazily."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from actline.errors import UsageError
from actline.progress import track_progress

Rows = NDArray[np.int64]
Split = tuple[Rows, Rows]  # training rows and held-out rows


def sample_held_out_groups(groups: Sequence[str], fraction: float, seed: int) -> set[str]:
    """Return about `fraction` of the groups: at least one, and never all of several."""
    from sklearn.model_selection import train_test_split

    if len(names := sorted(set(groups))) == 1:
        return set(names)
    size = min(max(1, round(fraction * len(names))), len(names) - 1)
    return set(train_test_split(names, test_size=size, random_state=seed % 2**32)[1])


def assign_group_folds(
    groups: Sequence[str], folds: int, seed: int, classes: ArrayLike | None = None
) -> Rows:
    """Return each item's fold index. Groups stay whole, and folds are stratified by `classes`."""
    from sklearn.model_selection import StratifiedGroupKFold

    targets = (
        np.zeros(len(groups)) if classes is None else np.unique(classes, return_inverse=True)[1]
    )
    if np.unique(targets, return_counts=True)[1].max() < folds:
        targets = np.zeros(len(groups))
    splitter = StratifiedGroupKFold(folds, shuffle=True, random_state=seed % 2**32)
    assigned = np.zeros(len(groups), int)
    with warnings.catch_warnings(action="ignore"):  # A class may have fewer items than folds.
        for fold, (_, test_rows) in enumerate(splitter.split(targets, targets, groups)):
            assigned[test_rows] = fold
    return assigned


def mask_half_of_groups(groups: Sequence[str]) -> NDArray[np.bool_]:
    """Return a mask of the items in every second group."""
    return np.asarray(np.unique(groups, return_inverse=True)[1] % 2 == 0)


def assign_folds(
    groups: Sequence[str],
    data_folds: Sequence[str | None],
    folds: int | str,
    seed: int,
    classes: ArrayLike | None = None,
) -> NDArray[np.str_]:
    """Return each item's fold: its group, its entry in `data_folds`, or a number."""
    if folds == "group":
        assigned = np.array(groups)
    elif not str(folds).isdecimal() or int(folds) < 2:
        raise UsageError(f"folds must be 'group' or an integer of at least 2, not {folds!r}")
    elif any(data_folds):
        assigned = np.array([fold or "" for fold in data_folds])
        if len(set(assigned)) != int(folds):
            raise UsageError(f"the data's fold column has {len(set(assigned))} values, not {folds}")
    elif len(set(groups)) < int(folds):
        raise UsageError(f"{folds} folds need as many groups, and the data has {len(set(groups))}")
    else:
        assigned = (assign_group_folds(groups, int(folds), seed, classes) + 1).astype(str)
    if len(set(assigned)) < 2:
        raise UsageError("cross-validation needs at least two groups")
    return assigned


def iter_fold_splits(
    folds: NDArray[Any], test_folds: Sequence[object] | None = None
) -> Iterator[Split]:
    """Yield the split for each fold, or for each of `test_folds`."""
    names = np.unique(folds).tolist() if test_folds is None else test_folds
    for name in track_progress(names, len(names), "Folds"):
        yield np.flatnonzero(folds != name), np.flatnonzero(folds == name)
