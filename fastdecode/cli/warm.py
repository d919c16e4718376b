"""`fastdecode warm`."""

from typing import Annotated

from typer import Argument, Option

from fastdecode.cli import options
from fastdecode.cli.terminal import print_diagnostic


def run_command(
    model: Annotated[str, Argument(help="A Hugging Face Hub id or a directory.")] = options.DEFAULT_MODEL,
    tokens: Annotated[int, Option(min=1, max=2**22, help="The number of tokens that the model writes.")] = 2**18,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Improve a model's drafts: fill its n-gram table from its own text, once, and store it on disk."""
    from fastdecode.cli import loading
    from fastdecode.engine.progress import create_progress_bar
    from fastdecode.engine.warm_drafts import warm_drafts

    loaded_model, tokenizer = loading.load_model(model, device, dtype)
    with create_progress_bar(True) as progress:
        task = progress.add_task("Generating", total=tokens)
        path = warm_drafts(loaded_model, tokenizer, tokens, lambda count: progress.update(task, completed=count))
    print_diagnostic(f"Wrote {path}")
