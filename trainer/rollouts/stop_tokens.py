"""The tokens that end a response."""

from typing import Any

from rollscope import InputError


def get_stop_token_ids(tokenizer: Any, model: Any, extra: tuple[str, ...]) -> list[int]:
    """Return the stop token ids: the tokenizer's EOS, then the model's, then those of `extra`."""
    model_eos = getattr(model.generation_config, "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(model_eos if isinstance(model_eos, list) else [model_eos])]
    for text in extra:
        tokens = tokenizer(text, add_special_tokens=False).input_ids
        if text in tokenizer.get_vocab():
            tokens = [tokenizer.convert_tokens_to_ids(text)]
        if len(tokens) != 1:
            raise InputError(
                f"sampling.stop_tokens: {text!r} is {len(tokens)} tokens for this model. "
                "List single tokens only."
            )
        ids += tokens
    size = model.get_input_embeddings().num_embeddings
    return [token for token in dict.fromkeys(ids) if token is not None and token < size]
