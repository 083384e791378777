"""The `adjudge` command. Each subcommand has a file, which parses flags and prints."""

import logging
import sys
from typing import Annotated

import typer

from adjudge.cli.ask import ask
from adjudge.cli.batch import batch
from adjudge.cli.bench import bench
from adjudge.cli.caches import list_cached, remove
from adjudge.cli.calibrate import calibrate
from adjudge.cli.cluster import RayCommand
from adjudge.cli.convert import convert
from adjudge.cli.decide import decide
from adjudge.cli.evaluate import evaluate
from adjudge.cli.generate import generate
from adjudge.cli.info import info
from adjudge.cli.mcp import mcp
from adjudge.cli.options import with_model_flags
from adjudge.cli.output import reopen_closed_streams
from adjudge.cli.pull import pull
from adjudge.cli.serve import serve
from adjudge.cli.train import train
from adjudge.cli.variables import HELP, ServeCommand
from adjudge.errors import AdjudgeError, SettingError
from adjudge.version import __version__

app = typer.Typer(
    help="Fast answers from System One decision models, and text from language models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_serve = with_model_flags(serve, generates=True)
for command in ask, decide, generate, _serve, batch, evaluate, calibrate, train, pull, convert, info, bench:
    if command is _serve:
        app.command(cls=ServeCommand, epilog=HELP)(command)
    else:
        app.command(cls=RayCommand if command.__name__ == "batch" else None)(command)
app.command()(with_model_flags(mcp))
app.command("list")(list_cached)
app.command()(remove)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"adjudge {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    reopen_closed_streams()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("adjudge: %(message)s"))
    logging.getLogger("adjudge").addHandler(handler)
    try:
        app(prog_name="adjudge", windows_expand_args=False)  # a state may hold * or %NAME%
    except (AdjudgeError, OSError) as error:
        print(f"adjudge: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingError) else 1)
