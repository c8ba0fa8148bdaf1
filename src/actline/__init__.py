"""Video in, action timeline out: where things change, what happens, and how well."""

from importlib import import_module
from typing import TYPE_CHECKING

from actline.errors import (
    ActlineError as ActlineError,
    DamagedInputError as DamagedInputError,
    InputError as InputError,
    UsageError as UsageError,
)
from actline.events import Event as Event
from actline.results import (
    Action as Action,
    Embedding as Embedding,
    Failure as Failure,
    LabelSummary as LabelSummary,
    Match as Match,
    Matches as Matches,
    MediaInfo as MediaInfo,
    Moment as Moment,
    Person as Person,
    Recognition as Recognition,
    RepetitionSet as RepetitionSet,
    Score as Score,
    Segment as Segment,
    ShotEmbeddings as ShotEmbeddings,
    Timeline as Timeline,
)
from actline.version import __version__ as __version__

# Imported lazily, so that `actline --help` loads no decoder or runtime.
_COMMANDS = (
    "analyze cache convert embed evaluate export find info recognize score split teach train watch"
)
_MODEL_RESULTS = "CacheInfo Evaluation Exported ModelInfo TeachResult Trained"
_MODULES = {name: f"pipeline.{name}" for name in _COMMANDS.split()} | {
    **dict.fromkeys(_MODEL_RESULTS.split(), "model_results"),
    "review": "review_app.launch",
    "Consumer": "video.live.consumer",
    "Recognizer": "tasks.recognizer.predict",
    "load_model": "tasks.recognizer.predict",
    "load_splitter": "tasks.splitter.detector",
}

if TYPE_CHECKING:
    from actline import models as models
    from actline.model_results import (
        CacheInfo as CacheInfo,
        Evaluation as Evaluation,
        Exported as Exported,
        ModelInfo as ModelInfo,
        TeachResult as TeachResult,
        Trained as Trained,
    )
    from actline.pipeline.analyze import analyze as analyze
    from actline.pipeline.cache import cache as cache
    from actline.pipeline.convert import convert as convert
    from actline.pipeline.embed import embed as embed
    from actline.pipeline.evaluate import evaluate as evaluate
    from actline.pipeline.export import export as export
    from actline.pipeline.find import find as find
    from actline.pipeline.info import info as info
    from actline.pipeline.recognize import recognize as recognize
    from actline.pipeline.score import score as score
    from actline.pipeline.split import split as split
    from actline.pipeline.teach import teach as teach
    from actline.pipeline.train import train as train
    from actline.pipeline.watch import watch as watch
    from actline.review_app.launch import review as review
    from actline.tasks.recognizer.predict import Recognizer as Recognizer, load_model as load_model
    from actline.tasks.splitter.detector import load_splitter as load_splitter
    from actline.video.live.consumer import Consumer as Consumer
else:
    __all__ = [name for name, value in globals().items() if isinstance(value, type)] + [*_MODULES]

    def __getattr__(name: str) -> object:
        if name == "models":
            return import_module("actline.models")
        if name not in _MODULES:
            raise AttributeError(f"module 'actline' has no attribute {name!r}")
        return getattr(import_module(f"actline.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
