from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given, strategies as st

from actline.tasks.viterbi import decode_states


@given(st.integers(0, 999))
def test_decode_states_finds_best_of_all_paths(seed):
    scores, transitions, durations = (
        np.random.default_rng(seed).normal(size=(n, 2)) for n in (5, 2, 3)
    )

    def score_path(runs):
        transition_score = sum(transitions[a[2], b[2]] for a, b in pairwise(runs))
        return transition_score + sum(
            scores[a:b, s].sum() + durations[b - a - 1, s] for a, b, s in runs
        )

    def iter_paths(start):
        for stop, state in product(range(start + 1, min(start + 3, 5) + 1), range(2)):
            yield from (
                [(start, stop, state), *rest] for rest in (iter_paths(stop) if stop < 5 else [[]])
            )

    assert score_path(decode_states(scores, transitions, durations)) == pytest.approx(
        max(map(score_path, iter_paths(0)))
    )


@given(st.integers(0, 999))
def test_uniform_change_scores_equal_their_transition_matrix(seed):
    scores, durations = np.random.default_rng(seed).normal(size=(20, 4)), np.zeros((1, 4))
    expected = decode_states(scores, np.eye(4) - 1, durations)
    assert decode_states(scores, np.full(20, -1.0), durations) == expected
