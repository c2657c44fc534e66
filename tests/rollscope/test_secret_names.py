import pytest

from rollscope import secrets

KEY = "Zq9xx81kkd10"


@pytest.mark.parametrize(
    "name", ["judge_tokens", "openai_keys", "openai_key2", "judge_token_2", "openai_key_backup"]
)
def test_plural_or_suffix_does_not_expose_key(name):
    assert secrets.redact_tree({"options": {name: [KEY]}}) == {"options": {name: ["[hidden]"]}}
    assert secrets.redact_text(f"task.options.{name}={KEY} x") == f"task.options.{name}=[hidden] x"


def test_settings_about_tokens_and_columns_stay():
    settings = {
        "max_tokens": 81920000,
        "stop_tokens": ["<|reserved200012|>", "Observation"],
        "reward_extra_keys": ["pass_at_10", "accuracy"],
        "key_file": "/keys/a81bc9d2e4.pem",
        "tokenizer": "a81bc9d2e4",
        "token_level": "sequence",
    }
    assert secrets.redact_tree(settings) == settings
