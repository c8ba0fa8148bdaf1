"""The five papers' networks as PyTorch modules. docs/models.md shows how to train each."""

from importlib import import_module
from typing import TYPE_CHECKING

# Imported lazily, since prediction imports this package's configurations and must not load torch.
_MODULES = {
    "Classifier": "models.classifier",
    "MAPFormer": "models.mapformer",
    "MQTSformer": "models.mqtsformer",
    "Preprocessing": "models.preprocessing",
    "SALDL": "models.saldl",
    "TemporalPerceiver": "models.temporal_perceiver",
    "TRX": "models.trx",
    "create_model": "pipeline.create_model",
    "list_models": "pipeline.create_model",
}

if TYPE_CHECKING:
    from actline.models.classifier import Classifier as Classifier
    from actline.models.mapformer import MAPFormer as MAPFormer
    from actline.models.mqtsformer import MQTSformer as MQTSformer
    from actline.models.preprocessing import Preprocessing as Preprocessing
    from actline.models.saldl import SALDL as SALDL
    from actline.models.temporal_perceiver import TemporalPerceiver as TemporalPerceiver
    from actline.models.trx import TRX as TRX
    from actline.pipeline.create_model import (
        create_model as create_model,
        list_models as list_models,
    )
else:
    __all__ = [*_MODULES]

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"actline.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
