"""Secrets in console text and on command lines."""

import pytest

from rollscope import secrets

KEY = "9f8e7d6c5b4a39281706f5e4d3c2b1a098765432"


@pytest.fixture(autouse=True)
def forget_registered_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_registered_secrets", set())


@pytest.mark.parametrize(
    "template",
    [
        "\x1b[33mapi_key\x1b[0m=\x1b[32m'{}'\x1b[0m",
        "\x1b[1mhf_{}\x1b[0m",
        "\x1b[32m'openai_key'\x1b[0m: \x1b[32m'{}'\x1b[0m",
        "openai_key: {}",
        "  judge_token:   '{}'",
        "token: {}",
        'OPENAI_KEY = "{}"',
        "│ openai_key │ {} │",
        "Authorization: Basic {}==",
        "{{'Authorization': 'Token {}'}}",
        "+ wandb login {}",
        "wandb login --relogin --host https://wandb.example {}",
        "wandb.login(key='{}')",
        "hf auth login --token {}",
        "['train.py', '--judge-key', '{}']",
        '{{\\"openai_key\\": \\"{}\\"}}',
        "curl -s -u me:{} localhost",
        "prompt_key=question;openai_key={}",
    ],
)
def test_secret_is_redacted_in_each_syntax(template):
    redacted = secrets.redact_text(f"before\n{template.format(KEY)}\nafter\n")

    assert KEY[:12] not in redacted and KEY[-12:] not in redacted
    assert redacted.startswith("before\n") and redacted.endswith("\nafter\n")
    assert secrets.redact_text(redacted) == redacted


def test_variable_is_redacted_when_colors_split_it(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "abc-12345678-def")

    assert secrets.redact_text("got abc-\x1b[1;36m12345678\x1b[0m-def") == "got [hidden]"


@pytest.mark.parametrize(
    "text",
    [
        "step:3 - actor/kl_token:0.001234567 - reward/pass: 0.53125000 - total_token: 123456789",
        "{'kl_token': '1.2345e-05', 'num_tokens': '123456789'} kl_token=-0.01234567",
        "\x1b[32mprompt_key\x1b[0m: question_text",
        "KeyError: 'ground_truth'. Missing key: model.layers.0.weight",
        "eos_token: <|endoftext|>",
        "Run wandb login --relogin to force a new login",
        "--use_auth_token --learning_rate 1e-6",
        "Basic arithmetic, with the hub_token argument",
    ],
)
def test_metrics_and_prose_are_unchanged(text):
    assert secrets.redact_text(text) == text


@pytest.mark.parametrize(
    "arguments",
    [
        ["--judge-key", KEY],
        [f"+reward.openai_key={KEY}"],
        ["login", KEY],
        [f"x; wandb login {KEY}"],
    ],
)
def test_command_secret_is_found_and_redacted(arguments):
    argv = ["wandb", *arguments]

    assert secrets.find_command_secrets(argv) == {KEY}
    assert secrets.redact_command(argv) == [a.replace(KEY, "[hidden]") for a in argv]


def test_expression_in_source_code_is_not_a_secret():
    source = f"api_key = os.environ['A']\nhub_token=args.hub_token\nexport JUDGE_KEY={KEY}\n"

    assert secrets.find_file_secrets(source) == {KEY}
