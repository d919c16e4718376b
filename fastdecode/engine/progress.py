"""The progress bar of `LLM` and of the command line."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def create_progress_bar(is_enabled: bool | None) -> Progress:
    """A bar on stderr. With `is_enabled=None` it is shown only on a terminal or in a notebook."""
    console = Console(stderr=True)
    if is_enabled is None:
        is_enabled = console.is_terminal or console.is_jupyter
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # Rich prints a newline for a disabled bar unless its console is quiet.
    console.quiet = not is_enabled
    return Progress(*columns, console=console, redirect_stdout=False, disable=not is_enabled)
