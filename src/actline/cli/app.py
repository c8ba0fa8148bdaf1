"""The `actline` command."""

import atexit
import gc
import io
import logging
import os
import sys
from typing import Annotated

import typer

import actline
from actline.cli import jobs, models, review, watch
from actline.cli.printing import LogPrinter
from actline.errors import ActlineError, UsageError, describe_error
from actline.exporters.text import sanitize_text

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"actline {actline.__version__}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Turn video into an action timeline: where things change, what happens, and how well."""


app.add_typer(jobs.app)
app.add_typer(watch.app)
app.add_typer(review.app)
app.add_typer(models.app)


def main() -> None:
    status = 1

    @atexit.register  # It is registered first, so it runs after the other exit handlers.
    def exit_without_teardown() -> None:
        """Freeing every module and model would take a tenth of a short run."""
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(status)

    if isinstance(sys.stdout, io.TextIOWrapper):  # A label need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("actline")
    log.addHandler(LogPrinter())
    log.setLevel(logging.INFO)
    log.propagate = False
    # NumPy's work here is small, and OpenBLAS's idle threads would spin beside the decoder.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    status = _run_app()
    if status == 130:  # After Ctrl-C, exit without joining the decoder threads.
        os._exit(status)
    sys.exit(status)


def _run_app() -> int:
    """Return the exit status."""
    try:
        app(prog_name="actline")
    except (ActlineError, OSError) as error:
        prefix = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
        print(sanitize_text(f"Error: {prefix}{describe_error(error)}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except SystemExit as system_exit:
        if not isinstance(system_exit.code, int | None):
            raise
        return system_exit.code or 0
    return 0
