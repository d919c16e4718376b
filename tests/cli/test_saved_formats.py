"""The files in data/ were written by fastdecode 0.1.0. Every later version must read them: never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fastdecode
from tests import reference, tiny
from tests.cli.helpers import BatchCommand
from tests.tiny_text import build_ascii_tokenizer, save_checkpoint

DATA_DIRECTORY = Path(__file__).parent / "data"


@pytest.mark.parametrize("repair", ["fix", "delete"])
def test_v1_results_resume(repair, tmp_path, monkeypatch, submitted_prompts):
    """The file has three results, one failed line, and a truncated last line."""
    monkeypatch.chdir(tmp_path)
    model, tokenizer = tiny.build_model("gpt2"), build_ascii_tokenizer()
    model.generation_config.repetition_penalty = 5.0  # 0.1.0 ignored it, so the rest of its file must too
    batch = BatchCommand(save_checkpoint(Path("model"), model), tmp_path)
    shutil.copy(DATA_DIRECTORY / "results_v1.jsonl", batch.output_path)
    saved = [json.loads(line) for line in batch.output_path.read_bytes().splitlines()[:-1]]
    lines = (DATA_DIRECTORY / "prompts_v1.jsonl").read_text("utf-8").splitlines()
    lines[2] = lines[2].replace('"text"', '"prompt"') if repair == "fix" else ""
    batch.write_lines(lines)

    assert batch.run().code == 0
    results = {result["id"]: result for result in batch.read_results()}
    assert list(results) == ([0, 1, 2, 3, 4, 5] if repair == "fix" else [0, 2, 3, 4, 5])
    for index in (0, 2, 3):
        assert results.pop(index) == saved[index] | ({"score": None} if index == 2 else {})  # NaN is not JSON
    for result in results.values():
        output_ids = reference.run_batch_search(model, tokenizer(result["prompt"], return_tensors="pt"), 6)[0][0]
        assert result["generation"]["text"] == tokenizer.decode(output_ids, skip_special_tokens=True)
    assert batch.run().code == 0
    assert len(submitted_prompts) == len(results)


def test_v1_hidden_stats_load_and_standardize_the_penalty():
    stats = fastdecode.HiddenStats(*torch.load(DATA_DIRECTORY / "hidden_stats_v1.pt"))
    expected = json.loads((DATA_DIRECTORY / "hidden_stats_v1.json").read_text())
    assert {"mean": stats.mean.tolist(), "std": stats.std.tolist()} == expected

    model, sequence = tiny.build_model("gpt2"), [5, 6, 7]
    settings = {"penalty_alpha": 0.6, "top_k": 4, "max_new_tokens": 8, "hidden_stats": stats}
    actual = fastdecode.generate(model, torch.tensor([sequence]), **settings)
    for _ in range(8):
        probabilities, candidates = model(torch.tensor([sequence])).logits[0, -1].softmax(0).topk(4)
        states = model.transformer(torch.tensor([[*sequence, token_id] for token_id in candidates])).last_hidden_state
        states = (states - torch.tensor(expected["mean"])) / torch.tensor(expected["std"])
        penalties = torch.cosine_similarity(states[:, -1:], states[:, :-1], dim=2).amax(1)
        sequence.append(int(candidates[(0.4 * probabilities - 0.6 * penalties).argmax()]))
    assert actual[0].tolist() == sequence
