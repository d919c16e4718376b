import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from fastdecode.tokenization.detokenizer import IncrementalDetokenizer
from fastdecode.tokenization.token_decoder import TokenDecoder
from tests.serving.fixtures import EOS, build_tokenizer


def build_byte_fallback_tokenizer():
    """Like Llama 2's: a space belongs to the next token, and is stripped at the start of a text."""
    tokens = ["▁", *"the", "▁t", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(
        models.BPE({token: index for index, token in enumerate(tokens)}, [("▁", "t")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


BYTE_LEVEL, BYTE_FALLBACK = TokenDecoder(build_tokenizer()), TokenDecoder(build_byte_fallback_tokenizer())
FRAGMENTS = st.sampled_from(["the", " the", " ", "t", "e", "😀", "안", "녕"])
TEXTS = st.lists(FRAGMENTS, min_size=1, max_size=12).map("".join)
with_each_decoder = pytest.mark.parametrize("decoder", [BYTE_LEVEL, BYTE_FALLBACK], ids=["byte-level", "byte-fallback"])


def run_detokenizer(decoder, token_ids, stop=(), prompt="the", finish_reason="length", step_length=1):
    """Returns the detokenizer, and the (text, spans) of each step."""
    detokenizer, chunks = IncrementalDetokenizer(decoder, decoder.tokenizer.encode(prompt), stop), []
    for start in range(0, len(token_ids), step_length):
        end = start + step_length
        chunks.append(detokenizer.decode_tokens(token_ids[start:end], finish_reason if end >= len(token_ids) else None))
        if detokenizer.finish_reason:
            break
    return detokenizer, chunks


def join_text(chunks):
    return "".join(text for text, _ in chunks)


@with_each_decoder
@given(prompt=TEXTS, text=TEXTS, stop=TEXTS.map(lambda text: text[:3]), step_length=st.integers(1, 3))
@settings(deadline=None, max_examples=200, derandomize=True)
def test_chunks_join_to_the_text_before_the_stop_and_agree_with_their_tokens(decoder, prompt, text, stop, step_length):
    token_ids = decoder.tokenizer.encode(text)
    detokenizer, chunks = run_detokenizer(decoder, token_ids, [stop], prompt, step_length=step_length)
    assert join_text(chunks) == text.partition(stop)[0]
    assert detokenizer.finish_reason == ("stop" if stop in text else "length")
    assert [span.token_id for _, spans in chunks for span in spans] == token_ids[: detokenizer.token_count]
    emitted = b""
    for chunk_text, spans in chunks:
        assert b"".join(span.data for span in spans) == chunk_text.encode()
        for span in spans:
            assert span.offset == len(emitted.decode(errors="ignore"))
            emitted += span.data


def test_an_incomplete_character_ends_as_a_replacement_character():
    assert join_text(run_detokenizer(BYTE_LEVEL, build_tokenizer().encode("a😀")[:-1])[1]) == "a\ufffd"


@pytest.mark.parametrize(("stop", "suffix_length"), [(["<|end|>"], 1), ([], 0)], ids=["stop string", "EOS"])
def test_a_special_token_ends_the_text_with_an_empty_span(stop, suffix_length):
    [the] = build_tokenizer().encode("the")
    detokenizer, chunks = run_detokenizer(BYTE_LEVEL, [the, EOS] + [the] * suffix_length, stop, finish_reason="stop")
    assert chunks == [("the", [(the, 0, b"the")]), ("", [(EOS, 3, b"")])]
    assert (detokenizer.finish_reason, detokenizer.token_count) == ("stop", 2)


@pytest.mark.parametrize(("prompt", "expected"), [("the", " the"), ("", "the")])
def test_the_prefix_space_is_stripped_only_at_the_start_of_a_text(prompt, expected):
    _, chunks = run_detokenizer(BYTE_FALLBACK, BYTE_FALLBACK.tokenizer.encode(" the"), prompt=prompt)
    assert join_text(chunks) == b"".join(span.data for _, spans in chunks for span in spans).decode() == expected


@with_each_decoder
def test_parts_of_a_character_share_its_offset(decoder):
    spans = list(decoder.align_tokens("t안e", decoder.tokenizer.encode("t안e")))
    assert [span[1:] for span in spans] == [(0, b"t"), (1, b"\xec"), (1, b"\x95"), (1, b"\x88"), (2, b"e")]


@pytest.mark.parametrize("run_length", [1, 3, 20])
@pytest.mark.parametrize(("min_token_count", "expected"), [(0, "a"), (1, "a"), (2, "a.bc"), (5, "a.bc.de")])
def test_stop_strings_start_after_the_minimum_length(run_length, min_token_count, expected):
    tokenizer = build_tokenizer()
    token_ids = tokenizer("a.bc.de.f")["input_ids"]
    detokenizer, text = IncrementalDetokenizer(TokenDecoder(tokenizer), (), ["."], min_token_count), ""
    while detokenizer.finish_reason is None:
        text += detokenizer.decode_tokens(token_ids[detokenizer.token_count :][:run_length])[0]
    assert (text, detokenizer.token_count) == (expected, len(expected) + 1)
