"""Real but tiny Hugging Face models, with rewards that they can learn in seconds."""

import math
import os
import signal

LETTERS = "abcdefgh"
EOS = 0
SIZES = {
    "vocab_size": 13,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "initializer_range": 0.1,
}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 64}
ARCHITECTURES = {
    "llama": _GATED | {"attention_dropout": 0.5},
    "gpt2": {"n_positions": 64},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.1},
    "qwen3": _GATED | {"head_dim": 8},
    "mistral": _GATED | {"sliding_window": 6},
    "gemma2": _GATED | {"head_dim": 8, "final_logit_softcapping": 2.0},
    "cohere": _GATED,
    "phi": _GATED,
    "bloom": {},
    "mamba": {"state_size": 4},
}


def save_model(path, architecture="llama", **settings):
    """Save a tiny model with a character-level tokenizer whose pad token is its EOS."""
    import tokenizers
    import torch
    import transformers

    vocabulary = {token: i for i, token in enumerate(["<eos>", *LETTERS, " ", ".", "<", ">"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", pad_token="<eos>"
    ).save_pretrained(path / "tokenizer")
    config = transformers.AutoConfig.for_model(
        architecture, **SIZES | ARCHITECTURES.get(architecture, {}) | settings
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return path


class Letters:
    """Write as many `a` as possible."""

    def __init__(self, letter="a"):
        self.letter = letter

    def prompts(self):
        return [a + b * n for a in LETTERS for b in LETTERS[:4] for n in (1, 4)]

    def reward(self, response):
        return {"letters": response.count(self.letter) / 4, "length": -len(response) / 64}


def starts_with_a(response):
    return float(response.startswith("a"))


def has_a_letter(response):
    return float(any(letter in response[:1] for letter in "abc"))


def constant():
    return 0.1


def unreliable(response):
    if response.startswith("b"):
        raise TimeoutError("the judge is down")
    return math.nan if response.startswith("c") else response.count("a")


def broken(response):
    raise TimeoutError("the judge is down")


_calls = 0


def _count_call():
    global _calls
    _calls += 1
    return _calls


def signalling(responses):
    """Send this process the signal that TINY_SIGNAL specifies as `SIGNAL:batch`."""
    name, _, batch = os.environ.get("TINY_SIGNAL", ":0").partition(":")
    if _count_call() == int(batch):
        os.kill(os.getpid(), getattr(signal, name))
    return [response.count("a") for response in responses]


def with_outlier(responses):
    rewards = [response.count("a") for response in responses]
    if _count_call() == 12:
        rewards[3] = 1000
    return rewards


def killing(responses):
    """Kill the process that TINY_KILL specifies as `pid:batch`."""
    pid, _, batch = os.environ.get("TINY_KILL", ":0").partition(":")
    if _count_call() == int(batch):
        os.kill(int(pid), signal.SIGKILL)
    return [response.count("a") + len(response) % 3 for response in responses]


def easy_prompts(prompt, response):
    return 1.0 if prompt in "abc" else len(response) / 10 if prompt in "defg" else 0.0
