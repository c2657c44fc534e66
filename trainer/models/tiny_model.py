"""The tiny test model (`model.name=pocket`): a Llama of 44,000 parameters."""

import string
from typing import Any

import tokenizers
import torch
import transformers

NAME = "pocket"
_EOS = "<eos>"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_WORDS = """
    the a film plot cast music script ending story acting was is felt seemed and but , . =
    very quite rather really so too good great moving clever bad dull slow silly
    long odd loud quiet max square 0 1 2 3 4 5 6 7 8 9 search[ finish["""
_TAGS = ("<answer>", "]</answer>", "<information>", "</information>")


def build_tokenizer() -> Any:
    """Build a tokenizer with one token per tiny-task word and per other ASCII character."""
    pieces = [_SPACE + word for word in _WORDS.split()]
    pieces += [_SPACE, *_TAGS, *string.digits, *string.ascii_letters, *string.punctuation, "\n"]
    scored_pieces = [(piece, -1.0) for piece in (_EOS, "<unk>", *pieces)]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram(scored_pieces, unk_id=1))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.decoder = tokenizers.decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_EOS, pad_token=_EOS, unk_token="<unk>"
    )


def build_model() -> Any:
    """Build the model, with the same random weights on every call."""
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=len(build_tokenizer()),
        hidden_size=48,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=512,
        initializer_range=0.1,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).eval()
