"""Token text, on real tokenizers of each family."""

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollscope.token_text import TokenDecoder

TEXT = " so x ≤ 3 naïve 🙂🙂 鬱鬱鬱 ."


def build_metaspace_tokenizer():
    tokens = [*"▁asox3.", "▁a", "▁x", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "x")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def build_byte_level_tokenizer():
    """Build a tokenizer whose only merge joins the last byte of 鬱 to the next one's first."""
    pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    first, _, last = pre_tokenizer.pre_tokenize_str("鬱")[0][0]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), last + first]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(last, first)]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("build", [build_metaspace_tokenizer, build_byte_level_tokenizer])
def test_token_texts_concatenate_to_the_text(build):
    tokenizer = build()
    token_ids = tokenizer(TEXT).input_ids
    texts = TokenDecoder(tokenizer).decode_tokens(token_ids)

    assert len(texts) == len(token_ids) and "".join(texts) == TEXT
    assert texts[texts.index("≤") - 2 :][:3] == ["", "", "≤"]


def test_incomplete_character_does_not_move_to_the_next_token():
    tokenizer = build_byte_level_tokenizer()
    token_ids = tokenizer("≤").input_ids[:2] + tokenizer("x").input_ids

    assert TokenDecoder(tokenizer).decode_tokens(token_ids) == [
        "",
        "\N{REPLACEMENT CHARACTER}",
        "x",
    ]
