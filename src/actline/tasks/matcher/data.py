"""Sampling few-shot episodes."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from actline.training.examples import Example, list_labels
from actline.training.grouping import find_groups
from actline.training.splits import Rows

log = logging.getLogger("actline")


class Episode(NamedTuple):
    support: Rows  # [way, shot]
    queries: Rows  # [way, queries]


@dataclass(frozen=True)
class EpisodeSampler:
    """Items of one source never serve as both support and query."""

    members: Sequence[Rows]  # of each class
    sources: Rows  # of each item
    way: int
    shot: int
    queries: int = 1

    def draw(self, rng: Generator, classes: Sequence[int] = (), shot: int = 0) -> Episode:
        """`classes` are always included in the episode."""
        other_classes = [c for c in rng.permutation(len(self.members)).tolist() if c not in classes]
        support, queries = [], []
        for label in [*classes, *other_classes][: self.way]:
            rows = rng.permutation(self.members[label])
            usable = rows[get_query_mask(self.sources[rows], self.shot)]
            query_rows = usable[: self.queries]
            if (~np.isin(self.sources[rows], self.sources[query_rows])).sum() < self.shot:
                shares_source = self.sources[rows] == self.sources[int(usable[0])]
                query_rows = rows[shares_source]
            support.append(rows[~np.isin(self.sources[rows], self.sources[query_rows])])
            queries.append(np.resize(query_rows, self.queries))
        return Episode(np.stack([rows[: shot or self.shot] for rows in support]), np.stack(queries))

    def iter_episodes(self, seed: int, numbers: Sequence[int]) -> Iterator[Episode]:
        return (self.draw(np.random.default_rng((seed, number))) for number in numbers)


def get_query_mask(sources: Rows, shot: int) -> NDArray[np.bool_]:
    """Mask of a class's items for which `shot` or more items have another source."""
    _, source_indices, sizes = np.unique(sources, return_inverse=True, return_counts=True)
    return np.asarray(len(sources) - sizes[source_indices] >= shot)


def find_usable_classes(
    examples: Sequence[Example], separate_sources: bool, shot: int
) -> tuple[dict[str, Rows], Rows]:
    """The rows of each class that has enough examples, and each example's source."""
    sources = np.unique(
        find_groups(examples) if separate_sources else range(len(examples)), return_inverse=True
    )[1]
    labels = np.array([example.label for example in examples])
    members = {label: np.flatnonzero(labels == label) for label in list_labels(examples)}
    if skipped := [
        label for label, rows in members.items() if not get_query_mask(sources[rows], shot).any()
    ]:
        log.warning(
            f"Too few examples or sources for {shot} shots and a query: {', '.join(skipped[:10])}."
        )
    return {label: rows for label, rows in members.items() if label not in skipped}, sources
