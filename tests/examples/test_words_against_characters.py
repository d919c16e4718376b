import pytest
import torch
import typer
from typer.testing import CliRunner

from examples import words_against_characters as example

VERSE = "The owl said, Come and see: it's late."
TINY_FLAGS = "--steps", "60", "--width", "32", "--characters", "80"


@pytest.fixture
def run_example(tmp_path):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(example.main)

    def run_example(*flags, text=None):
        lines = "".join(f"Owl1:{number} {VERSE}\r\n" for number in range(200))
        (tmp_path / "text.txt").write_bytes(lines.encode("utf-8-sig") if text is None else text)
        return CliRunner().invoke(
            app, [str(tmp_path / "text.txt"), "--checkpoints", str(tmp_path), *TINY_FLAGS, *flags]
        )

    return run_example


def extract_texts(result):
    return result.stdout[: result.stdout.index("method")]


def test_both_models_learn_the_text_and_a_second_run_loads_them(run_example, monkeypatch):
    first = run_example()
    assert first.exit_code == 0, first.output
    for unit in "characters", "words":
        assert first.stdout.split(f"{unit}, greedy:\n")[1].splitlines()[1] == VERSE.lower()
        assert all(f"{unit}, {method}:" in first.stdout for method in example.METHODS)
    monkeypatch.delattr(example.LanguageModel, "compute_loss")
    assert extract_texts(run_example()) == extract_texts(first)


def test_interrupted_training_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    text, loss, calls = VERSE * 40, example.LanguageModel.compute_loss, []
    vocabulary = example.Vocabulary(text, example.TrainingConfig("characters", ".", 8, 6, 0.01))

    def count_calls(*arguments):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return loss(*arguments)

    monkeypatch.setattr(example, "CHECKPOINT_INTERVAL", 3)
    monkeypatch.setattr(example.LanguageModel, "compute_loss", count_calls)
    arguments = vocabulary.encode(text), vocabulary, tmp_path / "model.pt"
    with pytest.raises(KeyboardInterrupt):
        example.train_model(*arguments)
    example.train_model(*arguments)
    assert (len(calls), torch.load(tmp_path / "model.pt")[0]) == (5 + 3, 6)


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [([], b"Too short.", "has 2 words"), ([], b"caf\xe9 noir", "not UTF-8"), (["--prompt", "Zebra"], None, "'zebra'")],
)
def test_invalid_input_is_reported(run_example, flags, text, message):
    result = run_example(*flags, text=text)
    assert result.exit_code == 2
    assert message in result.stderr
