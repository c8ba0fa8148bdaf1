"""A semi-Markov Viterbi decoder: the most likely sequence of states and their durations."""

import numpy as np

from actline.models.feature_groups import Floats

_MAX_DURATION = 120  # time steps; a longer run needs a self-transition


def compute_duration_scores(log_means: Floats, log_stds: Floats) -> Floats:
    """[L, S]: the log density of each duration, under a Student's t distribution of its log."""
    logs = np.log(np.arange(1, _MAX_DURATION + 1))[:, None]
    deviations = (logs - log_means) / log_stds
    return np.asarray(-2.5 * np.log1p(deviations**2 / 4) - logs - np.log(log_stds))


def decode_states(
    scores: Floats, transitions: Floats, durations: Floats, is_ongoing: bool = False
) -> list[tuple[int, int, int]]:
    """Find the path with the highest score.

    Args:
        scores: [T, S], the log likelihood of each state at each time step.
        transitions: [S, S], the log probability that the column's state follows the row's; or
            [T], the score of any change of state before each time step, which is at most 0.
        durations: [L, S], the score of a run of 1 to L time steps.
        is_ongoing: Whether the last run may continue, so that it scores as any longer one.

    Returns:
        The start, the stop and the state of each run. The runs tile the time steps.
    """
    (step_count, state_count), max_duration = scores.shape, len(durations)
    cumulative = np.cumulative_sum(scores, axis=0, dtype=float, include_initial=True)
    entry_scores, states = np.zeros((step_count + 1, state_count)), np.arange(state_count)
    starts, predecessors = np.zeros((2, step_count + 1, state_count), np.int32)
    for step in range(1, step_count + 1):
        earliest = max(0, step - max_duration)
        if is_ongoing and step == step_count:
            durations = np.maximum.accumulate(durations[::-1])[::-1]
        candidates = entry_scores[earliest:step] + durations[step - earliest - 1 :: -1]
        best = candidates.argmax(0)
        starts[step], exit_scores = earliest + best, candidates[best, states] + cumulative[step]
        if transitions.ndim == 1:
            changed = exit_scores.max() + transitions[min(step, step_count - 1)]
            predecessors[step] = np.where(exit_scores < changed, exit_scores.argmax(), states)
            entry_scores[step] = np.maximum(exit_scores, changed) - cumulative[step]
        else:
            pair_scores = exit_scores[:, None] + transitions
            predecessors[step] = pair_scores.argmax(0)
            entry_scores[step] = pair_scores[predecessors[step], states] - cumulative[step]
    runs, state, stop = [], int(exit_scores.argmax()), step_count
    while stop:
        start = int(starts[stop, state])
        runs.append((start, stop, state))
        state, stop = int(predecessors[start, state]), start
    return runs[::-1]
