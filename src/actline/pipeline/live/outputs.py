"""The consumers behind the `record`, `webhook` and `show` options of `watch`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack

from actline.errors import UsageError
from actline.files import DEFAULT_OUTPUT_DIRECTORY, PathLike, to_path
from actline.tasks.labels import Labels
from actline.video.live.consumer import Consumer

DEFAULT_RECORD_LIMIT = 5.0  # gigabytes


def create_outputs(
    vocabulary: Sequence[str],
    *,
    out: PathLike | None,
    record: Labels | None,
    record_limit: float | None,
    webhook: str | None,
    show: bool,
    port: int,
    browser: bool,
) -> list[Consumer]:
    """Create the requested consumers, importing only those. `vocabulary` is the model's labels."""
    if record is None and record_limit is not None:
        raise UsageError("`record_limit` requires `record`")
    if not show and port:
        raise UsageError("`port` requires `show`")
    outputs: list[Consumer] = []
    with ExitStack() as stack:  # If one is refused, the earlier ones are closed.
        stack.callback(_close_all, outputs)
        if webhook is not None:
            from actline.pipeline.live.webhook import Webhook

            outputs.append(Webhook(webhook))
        if record is not None:
            from actline.pipeline.live.recorder import Recorder

            directory = to_path(DEFAULT_OUTPUT_DIRECTORY if out is None else out, "`out`") / "clips"
            limit = DEFAULT_RECORD_LIMIT if record_limit is None else record_limit
            outputs.append(Recorder(record, vocabulary, directory, limit))
        if show:
            from actline.pipeline.live.page import LivePage

            outputs.append(page := LivePage(port))
            print(page.url, file=sys.stderr, flush=True)  # The events are on standard output.
            if browser:
                page.open_browser()
        stack.pop_all()
    return outputs


def _close_all(consumers: Sequence[Consumer]) -> None:
    for consumer in consumers:
        consumer.close()
