"""Contrastive search on real models. Run on transformers 4.55.4, this writes the tokens that the tests expect:

.venv-reference/bin/python tests/real/record.py
"""

import json
from pathlib import Path

import torch
import transformers

RECORD_PATH = Path(__file__).with_name("transformers-4.55.4.json")
TEXTS = [
    "The lighthouse keeper opened the door and",
    "In 1969, two engineers in a small office near the harbour began to",
]
QUESTIONS = [
    "Write a story about a lighthouse keeper.",
    "Translate to German: The old bridge was closed for most of last winter.",
]
CASES = {
    "openai-community/gpt2": (transformers.AutoModelForCausalLM, TEXTS),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (transformers.AutoModelForCausalLM, TEXTS),
    "google/flan-t5-small": (transformers.AutoModelForSeq2SeqLM, QUESTIONS),
    "openai/whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, None),
}
CONTRASTIVE = {"penalty_alpha": 0.6, "top_k": 4, "min_new_tokens": 20, "max_new_tokens": 20}


def load_case(name):
    """The model in float32, and a batch of two inputs."""
    model_class, texts = CASES[name]
    model = model_class.from_pretrained(name).float()
    if texts is None:
        time = torch.arange(48000) / 16000
        waveforms = [(torch.sin(pitch * time * (1 + time)) * torch.sin(9 * time)).numpy() for pitch in (700, 2100)]
        features = transformers.AutoFeatureExtractor.from_pretrained(name)(
            waveforms, sampling_rate=16000, return_tensors="pt"
        )
        return model, {"input_features": features.input_features, "language": "en", "task": "transcribe"}
    side = "right" if model.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, dict(tokenizer(texts, padding=True, return_tensors="pt"))


if __name__ == "__main__":
    assert transformers.__version__ == "4.55.4", transformers.__version__
    lines = []
    for name in CASES:
        model, inputs = load_case(name)
        lines.append(f'  "{name}": {json.dumps(model.generate(**inputs, **CONTRASTIVE).tolist())}')
    RECORD_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
