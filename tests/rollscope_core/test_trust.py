"""Signature verification, the trust prompt, and the text that it may print."""

import hmac

import pytest

from rollscope import InputError
from rollscope_core.formatting import format_list, printable
from rollscope_core.trust import compute_signature, require_trust, verify_signature
from trainer.config.code_trust import sign_code


@pytest.fixture(autouse=True)
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "rollscope" / "signing-key"


@pytest.mark.parametrize("signature", [None, "", 0, ["a"], "0" * 64, "é\ud800"])
def test_invalid_signature_does_not_verify(signature):
    assert not verify_signature("text", signature)


def test_signature_verifies_only_its_text_and_only_with_the_key(key_file):
    signature = compute_signature("text")
    assert verify_signature("text", signature) and not verify_signature("other", signature)

    key_file.write_text("")
    assert not any(verify_signature("text", value) for value in (signature, None, ""))


def test_signed_text_of_a_native_run_is_that_of_released_versions(key_file):
    signature = sign_code({"reward": {"function": "rewards:score"}}, "/project")
    payload = (
        '[{"eval.reward": null, "retrieval.url": null, "reward.function": "rewards:score", '
        '"task.name": null, "task.options": null, "vllm.urls": null}, "/project"]'
    )

    assert signature == hmac.new(key_file.read_bytes(), payload.encode(), "sha256").hexdigest()


def test_noninteractive_trust_check_names_all_code():
    require_trust([], "run", trusted=False)
    require_trust(["a:f"], "run", trusted=True)
    with pytest.raises(InputError, match=r"'a:f' and 'b:g'.*--trust-code"):
        require_trust(["a:f", "b:g"], "run", trusted=False)


def test_printable_redacts_secrets_and_escapes_control_characters():
    assert printable("https://user:hunter2hunter2@host/") == "https://[hidden]@host/"
    assert printable("\x1b[2J\u202e\ud800 é\n") == "\\x1b[2J\\u202e\\ud800 é\n"


def test_format_list_counts_omitted_items():
    assert format_list(["a", "b"], 2) == "a, b"
    assert format_list(["a", "b", "c"], 2) == "a, b and 1 more"
