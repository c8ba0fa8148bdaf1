"""Loading benchmarks' pickle files without executing code."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from actline.errors import InputError, describe_error


def _load_scalar(number_type: _NumberType, content: bytes) -> Any:
    return np.frombuffer(content, number_type.dtype)[0].item()


class _NumberType:
    """Replaces numpy.dtype, whose own unpickling trusts its input."""

    def __init__(self, code: str, *_: object) -> None:
        if code not in ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"):
            raise pickle.UnpicklingError(f"it holds an array of {code!r}, not of numbers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(list[Any]):
    """Replaces numpy.ndarray with nested lists."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, number_type, is_fortran, content = state
        self[:] = _load_array(content, number_type, shape, "F" if is_fortran else "C")


def _load_array(
    content: bytes, number_type: _NumberType, shape: tuple[int, ...], order: Any
) -> Any:
    values = np.frombuffer(content, number_type.dtype)
    return values.reshape(shape, order=order).tolist() if values.size else []


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # Protocols 0 to 2 store bytes this way.
            return lambda text, _: text.encode("latin-1")
        replacements = {
            "dtype": _NumberType,
            "scalar": _load_scalar,
            "ndarray": None,
            "_reconstruct": lambda *_: _Array(),
            "_frombuffer": _load_array,
        }
        if module.partition(".")[0] == "numpy" and name in replacements:
            return replacements[name]
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def load_plain_data(path: Path) -> Any:
    """Load numbers, strings, lists, tuples and dicts. NumPy values are converted to those."""
    try:
        with path.open("rb") as file:
            return _RestrictedUnpickler(file).load()
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(path, f"is not a pickle of plain data: {describe_error(error)}") from error
