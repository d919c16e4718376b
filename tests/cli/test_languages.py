"""The 16 languages of Su and Collier's paper, through tokenizers that split nearly every character."""

import io
import json
import sys

import pytest

from fastdecode.cli import main
from tests.tiny_text import build_byte_tokenizer, build_scripted_model, run_cli, save_checkpoint

# A prompt and its continuation.
TEXTS = {
    "ar": ("في الصباح الباكر", " خرج الصياد إلى البحر."),
    "bn": ("আজ সকালে বৃষ্টি", " হচ্ছিল, তাই বাড়িতে ছিলাম।"),
    "de": ("Über die Brücke", " fährt früh eine Straßenbahn."),
    "en": ("The baker's café", " opens early — even on Sundays 🥐."),
    "es": ("¿Dónde está el niño", " que compró la canción?"),
    "fr": ("L'été dernier, à Nîmes", ", ma sœur était déjà là !"),
    "hi": ("आज सुबह बारिश", " हो रही थी, इसलिए हम घर पर रहे।"),
    "id": ("Pagi ini hujan turun", ", jadi anak-anak tinggal di rumah."),
    "it": ("Perché la città", " è così tranquilla lunedì?"),
    "ja": ("今朝は雨だったので", "、家でコーヒーを飲みました。"),
    "ko": ("오늘 아침에는 비가", " 와서 집에 있었습니다."),
    "nl": ("In België zag ik", " één ruïne bij 't water."),
    "pt": ("Amanhã de manhã", " o avô irá à estação."),
    "ru": ("Сегодня утром шёл", " дождь, и мы остались дома."),
    "th": ("เมื่อเช้านี้ฝนตก", "หนัก เราจึงอยู่ที่บ้าน"),
    "zh": ("今天早上下雨了", "\uff0c所以我们留在家里。"),
}
TOKENIZERS = pytest.mark.parametrize("fallback", [False, True], ids=["byte-level", "byte-fallback"])


@TOKENIZERS
@pytest.mark.parametrize("language", TEXTS)
def test_multibyte_text_is_intact_with_and_without_streaming(language, fallback, tmp_path):
    prompt, continuation = TEXTS[language]
    tokenizer = build_byte_tokenizer(fallback)
    model = "--model", save_checkpoint(tmp_path, build_scripted_model(tokenizer, prompt + continuation), tokenizer)
    for flag in "--stream", "--no-stream":
        result = run_cli("generate", prompt, *model, flag)
        assert result.out == f"{prompt}{continuation}\n", result.err
    result = run_cli("compare", prompt, *model, "--methods", "greedy", "--json")
    assert json.loads(result.out)["methods"][0]["texts"] == [continuation]


@TOKENIZERS
@pytest.mark.parametrize("flag", ["--stream", "--no-stream"])
def test_truncation_inside_a_character_keeps_the_complete_ones(flag, fallback, tmp_path):
    tokenizer = build_byte_tokenizer(fallback)
    checkpoint = save_checkpoint(tmp_path, build_scripted_model(tokenizer, "今天早上"), tokenizer)
    assert run_cli("generate", "今天", "--model", checkpoint, "--max-new-tokens", 4, flag).out == "今天早\ufffd\n"


@TOKENIZERS
def test_an_invalid_byte_sequence_affects_no_other_character(fallback, tmp_path):
    tokenizer = build_byte_tokenizer(fallback)
    ids = tokenizer("今天早上 and 晚上")["input_ids"]
    cut_index = len(tokenizer("今天早上")["input_ids"])
    checkpoint = save_checkpoint(
        tmp_path, build_scripted_model(tokenizer, ids[: cut_index - 2] + ids[cut_index:]), tokenizer
    )
    assert run_cli("generate", "今天", "--model", checkpoint).out == "今天早\ufffd and 晚上\n"


def test_output_is_utf8_whatever_the_locale(tmp_path, monkeypatch):
    tokenizer = build_byte_tokenizer()
    checkpoint = save_checkpoint(tmp_path, build_scripted_model(tokenizer, "今天早上"), tokenizer)
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252", newline=""))
    monkeypatch.setattr(sys, "argv", ["fastdecode", "generate", "今天", "--model", checkpoint])
    with pytest.raises(SystemExit):
        main()
    assert stdout.buffer.getvalue() == "今天早上\n".encode()
