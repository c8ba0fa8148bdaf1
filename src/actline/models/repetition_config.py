"""The shapes of the repetition network's input and output. Prediction reads them without torch."""

import numpy as np

# The change in appearance, the flow, the magnitude of the change, flow histograms, camera shift
FEATURE_WIDTHS = 192, 96, 48, 24, 2
LEVEL_COUNT, MAX_LAG = 5, 32
BLOCK_SIZE = MAX_LAG * 2 ** (LEVEL_COUNT - 1)  # The input's length is a multiple of this.
WINDOW_SIZE = 4 * BLOCK_SIZE  # the input's length in prediction
BINS_PER_OCTAVE, LEVEL_BIN_COUNT = 6, 16
# The duration of each period bin, in samples
PERIODS = 4 * 2 ** (
    np.arange(LEVEL_BIN_COUNT + (LEVEL_COUNT - 1) * BINS_PER_OCTAVE) / BINS_PER_OCTAVE
)
