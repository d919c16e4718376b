"""Train an LSTM on characters and one on words, then compare five decoding methods on each.

    bible -f Gen1:1-Rev22:21 > kjv.txt        # Debian's bible-kjv; any UTF-8 text will do
    python examples/words_against_characters.py kjv.txt

A second run loads the checkpoints, and an interrupted run resumes from the last one.
"""

import hashlib
import math
import re
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor, nn

import fastdecode
from fastdecode import metrics

METHODS: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "temperature 0.7": {"do_sample": True, "top_k": 0, "temperature": 0.7},
    "top-k 10": {"do_sample": True, "top_k": 10},
    "nucleus 0.9": {"do_sample": True, "top_k": 0, "top_p": 0.9},
    "contrastive": {"penalty_alpha": 0.6, "top_k": 5},
}
WORD_PATTERN = r"\w+(?:'\w+)?"
UNKNOWN = "<unk>"  # replaces every symbol outside the MAX_SYMBOLS most frequent
MAX_SYMBOLS = 20_000
BATCH_SIZE, SEQUENCE_LENGTH = 16, 32  # of a training batch
CHECKPOINT_INTERVAL = 400

State = tuple[Tensor, Tensor]
stdout_console, stderr_console = Console(markup=False, emoji=False, highlight=False), Console(stderr=True)


@dataclass(frozen=True)
class TrainingConfig:
    unit: str
    pattern: str  # matches one symbol
    width: int
    steps: int
    learning_rate: float


TRAINING_CONFIGS = (
    TrainingConfig("characters", r"(?s).", 192, 5000, 5e-3),
    TrainingConfig("words", rf"{WORD_PATTERN}|[^ ]", 128, 2400, 8e-3),
)


class Vocabulary:
    def __init__(self, text: str, config: TrainingConfig) -> None:
        self.config = config
        most_common = Counter(re.findall(config.pattern, text)).most_common(MAX_SYMBOLS)
        self.symbols = [UNKNOWN, *(symbol for symbol, _ in most_common)]
        self.ids = {symbol: index for index, symbol in enumerate(self.symbols)}

    def encode(self, text: str) -> Tensor:
        return torch.tensor([self.ids.get(symbol, 0) for symbol in re.findall(self.config.pattern, text)])

    def decode(self, ids: Tensor) -> str:
        symbols = [self.symbols[index] for index in ids.tolist()]
        if self.config.unit == "characters":
            return "".join(symbols)
        return re.sub(r" (?=[,.:;?!)\n])|(?<=[(\n]) ", "", " ".join(symbols))


class LanguageModel(nn.Module):
    """Three LSTM layers, dropout and a linear layer. `forward` excludes `head`, as `Recurrent` requires."""

    def __init__(self, counts: Tensor, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(len(counts), width)
        self.lstm = nn.LSTM(width, width, num_layers=3, batch_first=True)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(width, len(counts))
        # PyTorch's default initialisation attenuates the signal over three layers, which slows a short training run.
        for name, weight in self.lstm.named_parameters():
            if name.startswith("weight_ih"):
                nn.init.normal_(weight, std=(1 if name.endswith("0") else 3) / math.sqrt(width))
        self.head.bias.data = ((counts + 1) / counts.sum()).log()

    def forward(self, tokens: Tensor, state: State | None) -> tuple[Tensor, State]:
        hidden, next_state = self.lstm(self.embed(tokens), state)
        return self.dropout(hidden), next_state

    def compute_loss(self, rows: Tensor, state: State | None) -> tuple[Tensor, State]:
        hidden, (h, c) = self(rows[:, :-1], state)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten()), (h.detach(), c.detach())


def read_text(path: Path) -> str:
    """In lower case, with single spaces, and without labels such as `Ge1:1` at the start of a line."""
    lines = (re.sub(r"^\w+:\d+ ", "", line).split() for line in path.read_text("utf-8-sig").lower().splitlines())
    return "\n".join(" ".join(words) for words in lines if words)


def train_model(ids: Tensor, vocabulary: Vocabulary, checkpoint: Path) -> LanguageModel:
    config = vocabulary.config
    torch.manual_seed(0)
    model = LanguageModel(ids.bincount(minlength=len(vocabulary.symbols)), config.width)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    start_step = 0
    if checkpoint.exists():
        start_step, model_state, optimizer_state = torch.load(checkpoint)
        model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)
    # Truncated backpropagation: each row covers a contiguous part of the text, and keeps its state between batches.
    batches = (
        ids[: len(ids) // BATCH_SIZE * BATCH_SIZE]
        .view(BATCH_SIZE, -1)
        .unfold(1, SEQUENCE_LENGTH + 1, SEQUENCE_LENGTH)
        .unbind(1)
    )
    state = None
    for step in track(
        range(start_step, config.steps), f"Training on {config.unit}", console=stderr_console, transient=True
    ):
        optimizer.param_groups[0]["lr"] = config.learning_rate * min((step + 1) / 30, 1, 2 - 2 * step / config.steps)
        loss, state = model.compute_loss(batches[step % len(batches)], state)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if (step + 1) % CHECKPOINT_INTERVAL == 0 or step + 1 == config.steps:
            stderr_console.print(f"{config.unit}: step {step + 1} of {config.steps}, loss {loss.item():.2f}")
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), checkpoint.with_suffix(".part"))
            checkpoint.with_suffix(".part").replace(checkpoint)
    return model.eval()


def compare_methods(
    model: LanguageModel, vocabulary: Vocabulary, prompt: str, length: int, known_words: set[str]
) -> Table:
    """Print each method's text of `length` symbols, and return the table of their metrics."""
    recurrent = fastdecode.Recurrent(model, model.head)
    ids = vocabulary.encode(f"\n{prompt.strip()} ")[None]  # whole words, at the start of a line
    fastdecode.generate(recurrent, ids, max_new_tokens=2, **METHODS["contrastive"])  # a warm-up, for fair timings
    table = Table("method", "rep-2", "rep-4", "diversity", "real words", "symbols/s", "words/s", box=None)
    for name, settings in METHODS.items():
        torch.manual_seed(0)
        start = time.perf_counter()
        output = fastdecode.generate(recurrent, ids, max_new_tokens=length, suppress_tokens=[0], **settings)
        seconds = time.perf_counter() - start
        text = vocabulary.decode(output[0, 1:])
        stdout_console.print(f"{vocabulary.config.unit}, {name}:", style="bold")
        stdout_console.print(text, end="\n\n")
        words = re.findall(WORD_PATTERN, text)[:-1]  # the last may be truncated
        known_percent = 100 * sum(word in known_words for word in words) / max(1, len(words))
        quality = metrics.rep_n([text], 2), metrics.rep_n([text], 4), metrics.diversity([text]), known_percent
        speed = length / seconds, len(words) / seconds
        table.add_row(name, *(f"{value:.1f}" for value in quality), *(f"{value:.0f}" for value in speed))
    return table


def main(
    path: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A UTF-8 text file.")],
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "The",
    characters: Annotated[int, typer.Option(min=1, help="The approximate length of each text.")] = 1000,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps. [default: each model's own]")] = None,
    width: Annotated[int | None, typer.Option(min=1, help="The LSTM hidden size. [default: each model's own]")] = None,
    checkpoints: Annotated[Path, typer.Option(help="The checkpoint directory.")] = Path("checkpoints"),
) -> None:
    """Train an LSTM on characters and one on words, then compare five decoding methods on each."""
    try:
        text, prompt = read_text(path), prompt.lower()
    except UnicodeDecodeError as error:
        raise typer.BadParameter(f"{path} is not UTF-8 ({error.reason} at byte {error.start}). Convert it.") from None
    words = re.findall(WORD_PATTERN, text)
    if len(words) < (min_word_count := 2 * BATCH_SIZE * SEQUENCE_LENGTH):
        raise typer.BadParameter(f"{path} has {len(words)} words. Pass a text of at least {min_word_count}.")
    configs = [replace(config, steps=steps or config.steps, width=width or config.width) for config in TRAINING_CONFIGS]
    vocabularies = [Vocabulary(text, config) for config in configs]
    if not prompt.strip() or not all(vocabulary.encode(prompt).all() for vocabulary in vocabularies):
        raise typer.BadParameter(f"--prompt must consist of words from {path}, got {prompt!r}.")

    checkpoints.mkdir(parents=True, exist_ok=True)
    tables = []
    for vocabulary in vocabularies:
        config, ids = vocabulary.config, vocabulary.encode(text)
        key = hashlib.sha256(f"{config}{text}".encode()).hexdigest()[:12]
        model = train_model(ids, vocabulary, checkpoints / f"{config.unit}-{key}.pt")
        length = math.ceil(characters * len(ids) / len(text))
        tables.append(compare_methods(model, vocabulary, prompt, length, set(words)))
        tables[-1].title = f"{len(vocabulary.symbols) - 1:,} {config.unit}"
    stdout_console.print(*tables)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(main)
    app()
