"""`fastdecode chat`: its options, and the loop that reads the user's messages."""

import contextlib
import sys
from typing import Annotated

from typer import Option

from fastdecode.cli import methods, options
from fastdecode.cli.speculation import SpeculationFlags
from fastdecode.cli.terminal import print_diagnostic

_HELP = "/clear starts over, and /exit or Ctrl-D exits. Ctrl-C stops a reply. End a line with \\ to continue it."


def run_command(
    model: options.Model = options.DEFAULT_MODEL,
    system: options.System = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The maximum number of tokens in a reply.")] = 1024,
    stop: options.Stop = None,
    penalty_alpha: options.PenaltyAlpha = None,
    top_k: options.TopK = None,
    standardize: options.Standardize = False,
    do_sample: options.DoSample = False,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    speculate: options.Speculate = True,
    assistant_model: options.AssistantModel = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Hold a conversation in the terminal. Earlier turns stay in the KV cache."""
    filters = methods.omit_unset(temperature=temperature, top_p=top_p, min_p=min_p)
    settings = methods.select_method(penalty_alpha, top_k, do_sample, filters)
    methods.check_contrastive_flag("--standardize", standardize, settings)
    settings |= methods.omit_unset(max_new_tokens=max_new_tokens, repetition_penalty=repetition_penalty, stop=stop)
    (speculation := SpeculationFlags(speculate, assistant_model)).check_flags(settings)

    from fastdecode.cli.chat_session import create_session

    session = create_session(model, device, dtype, system, standardize, settings | {"seed": seed}, speculation)
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing and a history)
        print_diagnostic(_HELP)
    has_failed = False
    while (message := _read_message(is_interactive)) is not None and message.strip() != "/exit":
        if message.strip() == "/clear":
            session.messages.clear()
        elif message.strip():
            try:
                session.print_reply(message)
            except ValueError as error:
                print_diagnostic(f"error: {error}")
                has_failed = True
            except KeyboardInterrupt:
                if not is_interactive:
                    raise
    if has_failed and not is_interactive:
        sys.exit(1)


def _read_message(is_interactive: bool) -> str | None:
    """None at the end of the input. On a terminal, Ctrl-C discards the message."""
    lines: list[str] = []
    try:
        while (line := input(("... " if lines else ">>> ") * is_interactive)).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        print(end="\n" * is_interactive)
        return "\n".join(lines) if lines else None
    except KeyboardInterrupt:
        if not is_interactive:
            raise
        print()
        return ""
    return "\n".join([*lines, line])
