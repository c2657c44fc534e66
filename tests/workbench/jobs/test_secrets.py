"""Secrets in a real run's URLs, options, environment and errors reach no file of it."""

import pytest

from rollscope import secrets
from store import Run
from store.schema.views import VIEWS
from tests.trainer_harness import read_history
from trainer.run import main
from workbench.reports import html_report

OPTION, PASSWORD, QUERY, VARIABLE = SECRETS = [f"zq{n}" * 4 for n in range(4)]
GIVEN = f"task.options.api_key={OPTION}"
TASK = f"""
import os
from tests.tiny_models import Letters

class Leaky(Letters):
    def __init__(self, api_key):
        super().__init__()
        assert api_key == {OPTION!r}

    def reward(self, response):
        if "JUDGE_TOKEN" in os.environ:
            raise OSError(f"401 for {OPTION}, {PASSWORD} and {{os.environ['JUDGE_TOKEN']}}")
        return super().reward(response)
"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_registered_secrets", set())
    (tmp_path / "leaky.py").write_text(TASK)
    url = f"http://me:{PASSWORD}@127.0.0.1:1/find?access_token={QUERY}"
    return f"task.name={tmp_path}/leaky.py:Leaky {GIVEN} retrieval.url={url}"


@pytest.mark.slow
def test_no_secret_is_stored_logged_or_reported(train, settings, monkeypatch, capfd):
    run = train(f"{settings} steps=2")
    monkeypatch.setenv("JUDGE_TOKEN", VARIABLE)
    main(["--resume", str(run.path), "steps=4", *settings.split()])
    captured_output = "".join(capfd.readouterr())
    assert "401 for [hidden], [hidden] and [hidden]" in captured_output

    run = Run(run.path)
    with run.snapshot():  # A store is compressed, so searching its bytes is not enough.
        rows = str([run.rows(f"FROM raw.{table}") for table in VIEWS])
    files = [path.read_bytes().decode("latin") for path in run.path.rglob("*") if path.is_file()]
    texts = [rows, captured_output, html_report.render_html(run, []), *files]
    assert "401 for [hidden]" in rows
    assert [secret for secret in SECRETS if any(secret in text for text in texts)] == []


@pytest.mark.slow
def test_resume_requires_the_secret_and_is_bit_exact(train, settings, capsys):
    settings += " reward.normalize=running"
    uninterrupted_run = train(f"{settings} steps=2", "whole")
    partial_run = train(f"{settings} steps=1", "half")
    assert main(["--resume", str(partial_run.path), "steps=2"]) == 2
    assert "Give it again, as task.options.api_key=VALUE" in capsys.readouterr().err

    assert read_history(train.resume_run(partial_run, f"steps=2 {GIVEN}")) == read_history(
        uninterrupted_run
    )


@pytest.mark.parametrize(
    "text", ["eos_token=<|endoftext|>", "http://localhost:8000/v1?top_k=5", "git@host:me/repo"]
)
def test_ordinary_text_is_not_redacted(text):
    assert secrets.redact_text(text) == text


@pytest.mark.parametrize("variable", ["PROMPT_KEY", "MY_OWN_KEY", "STOP_TOKEN", "DB_PASSWORD"])
def test_common_word_in_a_secret_variable_does_not_corrupt_a_setting(monkeypatch, variable):
    monkeypatch.setenv(variable, "question")
    config = {"path": "data/questions.jsonl", "eval_path": "question.csv"}
    if variable != "DB_PASSWORD":
        config["prompt_field"] = "question"
    assert secrets.redact_tree(config) == config


@pytest.mark.parametrize(
    "name", ["openai_key", "judge_token", "judgeToken", "key", "api_keys", "db_pass", "gh_pat"]
)
@pytest.mark.parametrize("value", ["k8Zq41xPw0", "correct-horse"])
def test_keys_and_tokens_are_redacted_for_any_service(name, value):
    redacted_tree = secrets.redact_tree({"task": {"options": {name: value}}})
    assert redacted_tree == {"task": {"options": {name: "[hidden]"}}}


def test_secrets_are_redacted_in_arguments_numbers_and_variables(monkeypatch):
    monkeypatch.setenv("OPENAI_KEY", "k8Zq41xPw0")
    assert secrets.redact_text("401 for k8Zq41xPw0.") == "401 for [hidden]."
    assert (
        secrets.redact_text("task.options.judge_token=a81bc9d2e4")
        == "task.options.judge_token=[hidden]"
    )
    assert secrets.redact_tree({"password": 12345678}) == {"password": "[hidden]"}


def test_column_and_token_names_are_not_redacted():
    config = {"prompt_key": "question", "reward_fn_key": "data_source", "eos_token": "endoftext"}
    config |= {"tool_call_token": "<tool_call>", "max_token": 40960, "path": "a", "use_wandb": 1}
    assert secrets.redact_tree(config) == config
    assert secrets.redact_text("data.prompt_key=question") == "data.prompt_key=question"


def test_secret_override_can_be_passed_in_the_environment(monkeypatch, capsys):
    monkeypatch.setattr(secrets, "_registered_secrets", set())
    monkeypatch.setenv("ROLLSCOPE_SECRET_SETTINGS", f'["{GIVEN}"]')
    assert main(["pocket-grpo", "--check"]) == 0 and OPTION in capsys.readouterr().out
    monkeypatch.setenv("ROLLSCOPE_SECRET_SETTINGS", GIVEN)
    assert main(["pocket-grpo", "--check"]) == 2 and "JSON list" in capsys.readouterr().err
