"""The command line. Commands import torch inside their functions, so that `--help` is fast."""

import io
import sys
from typing import Annotated

import typer

from fastdecode import __version__
from fastdecode.cli import bench, chat, compare, generate, serve, warm
from fastdecode.cli.terminal import print_diagnostic

app = typer.Typer(
    help="Contrastive search at the price of greedy, and exact sampling without a sort.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("generate")(generate.run_command)
app.command("chat")(chat.run_command)
app.command("compare")(compare.run_command)
app.command("serve")(serve.run_command)
app.command("bench")(bench.run_command)
app.command("warm")(warm.run_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fastdecode {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the locale's encoding, as in a Windows pipe, may not cover Unicode
    try:
        app(prog_name="fastdecode")
    except (ValueError, TypeError, OSError) as error:
        print_diagnostic(f"error: {' '.join(str(error).split())}")
        sys.exit(2)
