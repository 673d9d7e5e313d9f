"""The `egparse` command.

Each command imports its dependencies when it runs, so that `--help` stays fast and only `demo` and
`serve` need Prefect. No log handler is installed: `logging` then prints each warning to standard error
as one line.
"""

import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, Parameter

from egmodel.errors import EgparseError
from flows.cli import demo, parse, predict, serve, train

app = App(
    name="egparse",
    help="Turn a clothing catalog into Parquet tables of masks, areas and positions.",
    default_parameter=Parameter(negative=()),
    result_action="return_none",
)
app.command(demo.run_demo, name="demo")
app.command(parse.run_parse, name="parse")
app.command(predict.run_predict, name="predict")
app.command(parse.run_report, name="report")
app.command(parse.run_export, name="export")
app.command(serve.run_serve, name="serve")
app.command(train.run_train, name="train")
app.command(train.run_label, name="label")
app.command(train.run_evaluate, name="evaluate")

models_app = App(name="models", help="List the versions in a registry, promote one or roll back to one.")
models_app.command(train.list_versions, name="list")
models_app.command(train.promote_version, name="promote")
app.command(models_app)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit with a message instead of a traceback on an `EgparseError`.

    Args:
        arguments: The command line without the program name. Defaults to `sys.argv[1:]`.
    """
    # SIGTERM raises KeyboardInterrupt, so that a run commits its results and releases its lease.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Filenames can contain characters that the output encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(sys.argv[1:] if arguments is None else arguments)
    except EgparseError as error:
        sys.exit(f"Error: {error}")
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. `sys.exit` would flush stdout and raise again.
        os._exit(128 + signal.SIGPIPE)
