"""Peak detection on coherence scores and Perceiver proposals. Positions are sample indices."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from actline.models.config import LevelConfig
from actline.models.feature_groups import Array, Floats

DECODER_VERSION = 2  # Increment when the boundaries change, to invalidate cached ones.
_MIN_SCORE = 0.04  # A lower score is never a boundary.
_DIP_FRACTION = 0.6  # Two peaks are distinct if the score between them drops below this fraction.
_LIKELY_SCORE, _HIGH_SCORE, _CERTAIN_SCORE = 0.5, 0.9, 0.99
_SHORT_GRADUAL_SAMPLES = 10  # A gradual transition of fewer samples also raises the sharp score.
_MONTAGE_SAMPLES = 4
_BLANK_CONTRAST = 3.0  # pixel standard deviation below which a frame is blank
_MAX_FADE_PEAKS = 3
_MIN_SHOT_SECONDS = 0.09  # minimum duration of a single-frame shot
MAX_BLANK_SECONDS = 3.0


class BoundaryEvidence(NamedTuple):
    """The output of both stages for one video."""

    scores: Floats  # [T, 2]: sharp and gradual
    positions: Floats  # of the proposals
    confidences: Floats


@dataclass(frozen=True, slots=True)
class Peak:
    position: int
    first: int
    last: int
    gradual: bool
    score: float
    support: float = 0.0  # the confidence of the proposal that snapped to it
    is_dense: bool = False  # More boundaries are nearby than a window has proposals.

    def get_confidence(self, blend: float) -> float:
        """Blend `score` and `support`. A high or dense peak, as in a montage, keeps its `score`."""
        blended = blend * self.support + (1 - blend) * self.score
        keeps_score = self.is_dense or (self.score >= _HIGH_SCORE and blend < 1)
        return max(blended, self.score) if keeps_score else blended


def get_window_starts(offsets: Array, sample_count: int, window: int) -> Array:
    """Return `offsets`, the multiples of `window`, with the last window aligned to the end."""
    return (offsets + (sample_count - window - offsets).clip(None, 0)).clip(0, None)


def locate_proposals(
    positions: Array, offsets: Array, sample_count: int, window: int
) -> tuple[Array, Array]:
    """Convert window-relative `positions` [windows, Q] to sample indices and a keep mask.

    The overlap of two windows is split at its midpoint. `offsets` is [windows, 1]. Accepts arrays
    (prediction) and tensors (export).
    """
    starts, next_offsets = get_window_starts(offsets, sample_count, window), offsets + window
    absolute = starts + positions * window  # Sample i covers i to i + 1.
    is_before_next = (next_offsets >= sample_count) | (
        2 * absolute < get_window_starts(next_offsets, sample_count, window) + next_offsets
    )
    keep_mask = (starts + offsets <= 2 * absolute) & is_before_next & (absolute < sample_count)
    return absolute - 0.5, keep_mask


def expand_peak(
    values: Floats, visited: Array, index: int, threshold: float, bounds: range
) -> tuple[int, int]:
    """Grow `index` over unvisited `values >= threshold` within `bounds`. Return (start, stop)."""
    start, stop = index, index + 1
    while start - 1 in bounds and not visited[start - 1] and values[start - 1] >= threshold:
        start -= 1
    while stop in bounds and not visited[stop] and values[stop] >= threshold:
        stop += 1
    return start, stop


def _find_local_peaks(curve: Floats, gradual: bool) -> list[Peak]:
    """Return the local maxima of `curve`, each with its range above `_DIP_FRACTION` of it."""
    visited, padded, peaks = np.zeros(len(curve), bool), np.pad(curve, 1), []
    maxima = np.flatnonzero((curve >= _MIN_SCORE) & (curve >= padded[:-2]) & (curve >= padded[2:]))
    for index in maxima[np.argsort(-curve[maxima], kind="stable")].tolist():
        if visited[index]:
            continue
        threshold = np.nextafter(baseline := _DIP_FRACTION * curve[index], np.inf)
        start, stop = expand_peak(curve, visited, index, threshold, range(len(curve)))
        visited[start:stop] = True
        if max(padded[start], padded[stop + 1]) < threshold:  # else the slope of a higher peak
            weights = curve[start:stop] - baseline
            centroid = start + round(float(weights @ np.arange(len(weights)) / weights.sum()))
            position = centroid if gradual else index
            peaks.append(Peak(position, start, stop - 1, gradual, float(curve[index])))
    return peaks


def find_peaks(scores: Floats, allow_adjacent: bool = False) -> list[Peak]:
    """Return peaks in time order. Of a sharp and a gradual peak that overlap, keep the higher.

    With `allow_adjacent`, consecutive samples can all be cuts, as in a slideshow.
    """
    sharp = {peak.position: peak for peak in _find_local_peaks(scores[:, 0], gradual=False)}
    for index in np.flatnonzero(scores[:, 0] >= _HIGH_SCORE).tolist() if allow_adjacent else ():
        sharp.setdefault(index, Peak(index, index, index, False, float(scores[index, 0])))
    gradual = []
    for peak in _find_local_peaks(scores[:, 1], gradual=True):
        overlapping = [sharp[i] for i in range(peak.first - 1, peak.last + 2) if i in sharp]
        if peak.last - peak.first < _SHORT_GRADUAL_SAMPLES and any(
            p.score > peak.score for p in overlapping
        ):
            continue
        gradual.append(peak)
        for weaker in (p for p in overlapping if p.score <= peak.score and p.score < _HIGH_SCORE):
            del sharp[weaker.position]
    peaks = {peak.position: peak for peak in [*sharp.values(), *gradual] if peak.position > 0}
    return [peaks[position] for position in sorted(peaks)]


def find_candidate_peaks(evidence: BoundaryEvidence, config: LevelConfig) -> list[Peak]:
    """Snap proposals to the score peaks, and add a peak for each proposal far from all of them."""
    allow_adjacent = config.encoder == "change" and not config.rate
    peaks = find_peaks(evidence.scores, allow_adjacent)
    centers = np.array([p.position for p in peaks])
    peak_scores = np.array([p.score for p in peaks])
    radii = max(2.0, 0.08 * config.window) + np.array([p.last - p.first for p in peaks])
    support = np.zeros(len(peaks))
    unmatched: dict[int, Peak] = {}
    for proposal in np.argsort(-evidence.confidences, kind="stable"):
        position, confidence = evidence.positions[proposal], float(evidence.confidences[proposal])
        if confidence < _MIN_SCORE:
            break
        low, high = np.searchsorted(centers, [position - config.window, position + config.window])
        closeness = 1 - abs(centers[low:high] - position) / radii[low:high]
        in_range = closeness >= 0
        affinity = peak_scores[low:high] * (0.2 + closeness) * in_range * (support[low:high] == 0)
        if affinity.any():
            support[low + affinity.argmax()] = confidence
        elif not in_range.any() and 0 < (index := round(position)) < len(evidence.scores):
            sharp, gradual = evidence.scores[index].tolist()
            unmatched.setdefault(
                index, Peak(index, index, index, gradual > sharp, max(sharp, gradual), confidence)
            )
    likely = centers[peak_scores >= _LIKELY_SCORE]
    neighbor_counts = _count_neighbors(likely, centers, config.window)
    snapped = [
        replace(peak, support=float(peak_support), is_dense=bool(count > config.proposals))
        for peak, peak_support, count in zip(peaks, support, neighbor_counts, strict=True)
    ]
    # Cuts a few frames apart can all score low, so raise their scores, unless a nearby peak above
    # `_CERTAIN_SCORE` shows that the model resolves them.
    in_montage = allow_adjacent & (_count_neighbors(likely, centers, _MONTAGE_SAMPLES) > 1)
    certain = centers[peak_scores >= _CERTAIN_SCORE]
    in_montage &= _count_neighbors(certain, centers, _MONTAGE_SAMPLES) == 0
    for index, peak in enumerate(snapped):
        if in_montage[index] and peak.is_dense and not peak.gradual and peak.score >= _LIKELY_SCORE:
            snapped[index] = replace(peak, score=(1 + peak.score) / 2)
    return sorted([*snapped, *unmatched.values()], key=lambda peak: peak.position)


def _count_neighbors(positions: Array, centers: Array, radius: int) -> Array:
    return positions.searchsorted(centers + radius) - positions.searchsorted(centers - radius)


def merge_blended_frames(peaks: list[Peak], times: Floats) -> list[Peak]:
    """Merge the two peaks around a blended frame, such as frame rate conversion produces."""
    merged = peaks[:1]
    for peak in peaks[1:]:
        previous = merged[-1]
        if (
            peak.position > previous.position + 1
            or times[peak.position] - times[previous.position] > _MIN_SHOT_SECONDS
        ):
            merged.append(peak)
        elif peak.score > previous.score:
            merged[-1] = peak
    return merged


def merge_fades(peaks: list[Peak], times: Floats, contrast: Floats) -> list[Peak]:
    """Merge a fade-out, the next fade-in and any peak between them into one amid the blanks."""
    merged, start = [], 0
    while start < len(peaks):
        peak, stop = peaks[start], start + 1
        for end in range(start + 1, min(start + _MAX_FADE_PEAKS, len(peaks))):
            if blanks := _find_fade_blanks(peaks[start], peaks[end], times, contrast):
                stop = end + 1
                peak = replace(
                    max(peaks[start:stop], key=lambda part: part.score),
                    position=blanks[len(blanks) // 2],
                    first=peaks[start].first,
                    last=peaks[end].last,
                    gradual=True,
                )
        merged.append(peak)
        start = stop
    return merged


def _find_fade_blanks(
    fade_out: Peak, fade_in: Peak, times: Floats, contrast: Floats
) -> range | None:
    """Return the range of blank samples between two peaks, or None unless they are one fade."""
    is_blank = contrast[fade_out.position : fade_in.position] < _BLANK_CONTRAST
    if not (fade_out.gradual or fade_in.gradual) or not is_blank.any():
        return None
    first, last = fade_out.position + np.flatnonzero(is_blank)[[0, -1]]
    # A peak covers the middle of its fade, so the blank frames start within one peak width of it.
    is_adjacent = (
        first - fade_out.last <= fade_out.last - fade_out.first + 3
        and fade_in.first - last <= fade_in.last - fade_in.first + 3
    )
    darkens = contrast[fade_out.last] < 0.6 * contrast[max(fade_out.first - 1, 0)]
    brightens = contrast[fade_in.first - 1] < 0.6 * contrast[fade_in.last]
    stays_blank = contrast[first : last + 1].max() < 1.5 * _BLANK_CONTRAST
    is_brief = times[last] - times[first] <= MAX_BLANK_SECONDS
    is_fade = is_adjacent and darkens and brightens and stays_blank and is_brief
    return range(first, last + 1) if is_fade else None
