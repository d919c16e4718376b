import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdecode import metrics

SPACED = st.lists(st.text(["a", "b", "é", "한", ".", " ", " ", "\n"], max_size=40), max_size=4)

# Ordinary sentences, written without spaces.
UNSPACED = {
    "zh": "今天早上下雨了。所以我们留在家里。下午天气转晴。孩子们跑到河边去放风筝直到天黑才回来吃晚饭。",
    "ja": "今朝は雨だったので、家でコーヒーを飲みました。午後になると空が晴れて、子どもたちは川へ行きました。",
    "th": "เมื่อเช้านี้ฝนตกหนักเราจึงอยู่ที่บ้านพอถึงตอนบ่ายท้องฟ้าแจ่มใสเด็กๆวิ่งไปเล่นว่าวริมแม่น้ำจนมืดค่ำ",
}


def test_counts_are_taken_per_text_and_then_summed():
    texts = ["a b a b a b", "a b c"]
    assert [metrics.rep_n(texts, n) for n in (2, 3, 4)] == pytest.approx([300 / 7, 200 / 5, 100 / 3])
    assert metrics.diversity(iter(texts)) == pytest.approx(100 * 4 / 7 * 3 / 5 * 2 / 3)


@given(SPACED, st.integers(1, 4))
def test_rep_n_is_the_share_of_n_grams_seen_before(texts, n):
    seen_before = []
    for words in map(str.split, texts):
        ngrams = [words[i : i + n] for i in range(len(words)) if i + n <= len(words)]
        seen_before += [ngram in ngrams[:i] for i, ngram in enumerate(ngrams)]
    assert metrics.rep_n(texts, n) == pytest.approx(100 * sum(seen_before) / max(1, len(seen_before)))


@pytest.mark.parametrize("text", UNSPACED.values(), ids=UNSPACED)
def test_diversity_detects_loops_in_scripts_without_spaces(text):
    assert "".join(metrics.words(text)) == text
    assert metrics.diversity([text]) > 90
    assert metrics.diversity([text[:11] * 10]) < 5
    assert metrics.diversity([text[1] * 200]) < 5


@given(st.text())
def test_words_drop_only_whitespace(text):
    assert "".join("".join(metrics.words(text)).split()) == "".join(text.split())


def test_a_latin_word_inside_chinese_stays_whole():
    assert metrics.words("我用Python写。") == ["我", "用", "Python", "写。"]


def test_a_single_string_is_one_text():
    assert metrics.rep_n("a b a b", 2) == pytest.approx(100 / 3)


def test_repeated_spans_exclude_the_first_occurrence():
    text = "we go up now, then\nwe go up we go up and so we go"
    assert [text[start:end] for start, end in metrics.repeated_spans(text, 2)] == ["we go up we go up", "we go"]
    assert metrics.repeated_spans(text, 2)[0][0] == text.index("\n") + 1


def test_invalid_arguments_are_reported():
    with pytest.raises(ValueError, match=r"n must be .* got 0"):
        metrics.rep_n(["a"], 0)
    with pytest.raises(TypeError, match=r"texts\[0\] must be a string"):
        metrics.diversity([[1, 2]])
