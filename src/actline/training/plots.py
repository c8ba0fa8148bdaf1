"""Plots of training and evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from actline.exporters.figures import create_figure, to_png
from actline.exporters.text import sanitize_text
from actline.training.marks.mark import IGNORED, NONE, Mark
from actline.video.inputs import get_natural_sort_key


@dataclass
class Curves:
    """Losses and per-item validation scores by epoch. `scores[0]` is from before training."""

    name: str
    metric_name: str
    keeps_last: bool = False
    losses: list[float] = field(default_factory=list)
    scores: list[list[float]] = field(default_factory=list)

    @property
    def mean_scores(self) -> list[float]:
        return [float(np.mean(scores)) for scores in self.scores]

    @property
    def selected_epoch(self) -> int:
        return self._select_epoch(self.mean_scores)

    def compute_unbiased_score(self, half: NDArray[np.bool_]) -> float | None:
        """Return the mean score of each `half` of the items at the epoch that the other selects.

        The selected epoch's own score is biased upwards, since it is a maximum on the same items.
        """
        scores = np.array(self.scores)
        if half.all() or not half.any():
            return self.mean_scores[-1] if self.keeps_last or not self.losses else None
        parts = [
            scores[self._select_epoch(scores[:, ~rows].mean(1)), rows] for rows in (half, ~half)
        ]
        return float(np.concatenate(parts).mean())

    def _select_epoch(self, measures: ArrayLike) -> int:
        """Return the last of the best epochs, since ties are common with few validation items."""
        return len(self.scores) - 1 - (0 if self.keeps_last else int(np.argmax(np.flip(measures))))


def draw_curves(stages: Sequence[Curves]) -> bytes:
    """Return a PNG with a column for each stage: its loss above its validation metric."""
    from matplotlib.ticker import MaxNLocator

    figure = create_figure(4.2 * max(len(stages), 1), 4.6)
    grid = figure.subplots(2, max(len(stages), 1), sharex="col", squeeze=False)
    for (top, bottom), curves in zip(grid.T, stages, strict=False):
        top.plot(range(1, len(curves.losses) + 1), curves.losses, marker=".")
        top.set(title=curves.name, ylabel="training loss")
        bottom.plot(curves.mean_scores, marker=".", color="tab:green")
        bottom.plot(
            curves.selected_epoch, curves.mean_scores[curves.selected_epoch], "k*", label="kept"
        )
        bottom.set(xlabel="epoch", ylabel=f"validation {curves.metric_name}")
        bottom.xaxis.set_major_locator(MaxNLocator(integer=True))
        bottom.legend()
    return to_png(figure)


def draw_confusion(
    counts: NDArray[np.int64], target_labels: Sequence[str], predicted_labels: Sequence[str]
) -> bytes:
    """Return a confusion matrix with a row for each target, normalised by row."""
    inches = 3.5 + 0.16 * min(len(predicted_labels), 120)
    figure = create_figure(inches + 1, inches)
    axes = figure.subplots()
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure.colorbar(axes.imshow(fractions, "Blues", vmin=0, vmax=1), shrink=0.6)
    axes.set(xlabel="predicted class", ylabel="true class")
    if len(predicted_labels) <= 120:
        style = {"fontsize": 8, "parse_math": False}
        axes.set_xticks(
            range(len(predicted_labels)), [s[:32] for s in predicted_labels], rotation=90, **style
        )
        axes.set_yticks(range(len(target_labels)), [t[:32] for t in target_labels], **style)
    for row, column in np.argwhere(counts) if len(predicted_labels) <= 40 else ():
        colour = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], c=colour, size=7, ha="center", va="center")
    return to_png(figure)


def draw_scatter(
    targets: NDArray[np.float64],
    scores: NDArray[np.float64],
    margins: NDArray[np.float64],
    folds: NDArray[np.str_],
) -> bytes:
    figure = create_figure(5.5, 5.5)
    axes = figure.subplots()
    for rows in (folds == fold for fold in np.unique(folds)):
        axes.errorbar(targets[rows], scores[rows], margins[rows], fmt="o", ms=4, lw=0.4)
    axes.axline((targets.mean(), targets.mean()), slope=1, color="grey", lw=1)
    axes.set(xlabel="true score", ylabel="predicted score and 90% interval, a colour for each fold")
    return to_png(figure)


def draw_timelines(rows: Sequence[tuple[str, Sequence[Mark], Sequence[Mark]]]) -> bytes:
    """Return a PNG of each recording's predicted steps above its marks."""
    from matplotlib import colormaps
    from matplotlib.patches import Patch

    all_labels = {mark.label for _, *tracks in rows for marks in tracks for mark in marks}
    labels = sorted(all_labels - {NONE, IGNORED}, key=get_natural_sort_key)
    colours = {label: colormaps["tab20"]((2 * n + n // 10) % 20) for n, label in enumerate(labels)}
    figure = create_figure(13, 1.1 * len(rows) + 0.8)
    for axes, (name, *tracks) in zip(
        figure.subplots(len(rows), squeeze=False)[:, 0], rows, strict=True
    ):
        for offset, marks in zip((1, 0), tracks, strict=True):
            visible = sorted(
                (m for m in marks if m.label in colours), key=lambda m: m.start - m.end
            )
            spans = [(mark.start, mark.end - mark.start) for mark in visible]
            fills = [colours[mark.label] for mark in visible]
            axes.broken_barh(spans, (offset, 0.9), facecolors=fills, edgecolor="white", lw=0.5)
        axes.set_title(sanitize_text(name)[-120:], size=9, loc="left", parse_math=False)
        axes.set_yticks([0.45, 1.45], ["marks", "actline"])
    axes.set_xlabel("seconds")
    handles = [
        Patch(color=colours[n], label=sanitize_text(n)[:30].replace("$", r"\$"))
        for n in labels[:40]
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=10, fontsize=8)
    return to_png(figure)
