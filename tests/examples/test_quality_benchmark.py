import json

import pytest

from benchmarks import quality
from fastdecode import metrics
from tests import reference, tiny
from tests.tiny_text import build_ascii_tokenizer, save_checkpoint


def test_quality_benchmark_resumes_and_records_the_metrics_of_its_texts(tmp_path, monkeypatch):
    model, tokenizer, prefixes = tiny.build_model("gpt2"), build_ascii_tokenizer(), ["One", "The second", "Third"]
    directory = save_checkpoint(tmp_path / "model", model)
    monkeypatch.setitem(quality.EXPERIMENTS, "paper", quality.Experiment((directory,), tuple(quality.SETTINGS), 3, 8))
    monkeypatch.setattr(quality, "BATCH_SIZE", 2)
    (path := tmp_path / "prefixes.jsonl").write_text("".join(f'{{"prefix": "{prefix}"}}\n' for prefix in prefixes))
    arguments = {"table": "paper", "path": path, "texts": tmp_path / "texts", "judge": directory, "results": tmp_path}

    quality.main(**arguments, phase="generate")
    (deleted := tmp_path / "texts/model/contrastive-0002.json").unlink()
    mtimes = {path: path.stat().st_mtime_ns for path in deleted.parent.iterdir()}
    quality.main(**arguments)
    assert mtimes == {path: path.stat().st_mtime_ns for path in mtimes}

    output_ids, _ = reference.run_batch_search(model, tokenizer(prefixes, padding=True, return_tensors="pt"), 8, k=5)
    texts = tokenizer.batch_decode(output_ids, skip_special_tokens=True)
    recorded = json.loads((tmp_path / "quality_paper.json").read_text())["models"][directory]
    assert list(recorded) == list(quality.SETTINGS)
    assert recorded["contrastive"]["coherence"] == pytest.approx(
        metrics.coherence(model, tokenizer, prefixes, texts), abs=1e-3
    )
