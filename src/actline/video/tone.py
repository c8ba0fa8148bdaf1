"""HDR (HLG and PQ, ITU-R BT.2100) to the SDR that the models were trained on."""

from functools import cache
from typing import Any

import numpy as np
from av.video.reformatter import ColorTrc
from numpy.typing import NDArray

HDR_TRANSFERS = (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)

_SDR_WHITE_NITS = 203.0  # ITU-R BT.2408
_HLG_PEAK_NITS = 1000.0
_KNEE = 0.8  # highlights are compressed above this fraction of SDR white
_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_YUV_BLACK = np.array([16, 128, 128], np.float32) * 256
_YUV_GAIN = np.array([256 / 219, 256 / 224, 256 / 224], np.float32)
_YUV_TO_RGB = np.array([[1, 0, 1.4746], [1, -0.16455, -0.57135], [1, 1.8814, 0]], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


@cache
def _build_linear_lut(transfer: int) -> NDArray[np.float32]:
    """Tabulate linear light for each 16-bit code: nits for PQ, 0 to 1 scene light for HLG."""
    code = np.linspace(0, 1, 65536)
    if transfer == ColorTrc.SMPTE2084:
        power = code ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        light = 10000 * ratio ** (1 / 0.1593017578125)
    else:
        log_segment = (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(code <= 0.5, code**2 / 3, log_segment)
    return light.astype(np.float32)


def tone_map(yuv: NDArray[Any], transfer: int, wide_gamut: bool) -> NDArray[np.uint8]:
    """16-bit limited-range BT.2020 YUV [H, W, 3] to 8-bit BT.709 RGB. Highlights roll off."""
    codes = (yuv - _YUV_BLACK) * _YUV_GAIN @ _YUV_TO_RGB.T
    light = _build_linear_lut(transfer)[codes.clip(0, 65535).astype(np.uint16)]
    if transfer == ColorTrc.ARIB_STD_B67:
        light *= _HLG_PEAK_NITS * (light @ _LUMA)[..., None] ** 0.2
    if wide_gamut:
        light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
    light /= _SDR_WHITE_NITS
    max_channel = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2])
    excess = np.maximum(max_channel - _KNEE, 0)
    compressed = _KNEE + (1 - _KNEE) * excess / (excess + 1 - _KNEE)
    light *= (compressed / (_KNEE + excess))[..., None]
    return np.asarray(np.rint(255 * light ** (1 / 2.4)), np.uint8)
