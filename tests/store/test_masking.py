import pytest

from paceline.common.redaction import (
    REDACTED,
    SECRETS_VARIABLE,
    looks_secret,
    mask,
    split_off_secrets,
    with_secrets,
)


@pytest.mark.parametrize(
    ("url", "is_secret"),
    [
        ("postgres://user:hush@host/db", True),
        ("git+https://hush@host/repo", True),
        ("https://hush:@host/file", True),
        ("git+ssh://git@host/repo", False),
        ("git+https://host/repo@main", False),
    ],
)
def test_a_url_with_a_login_is_a_secret(url, is_secret):
    assert looks_secret("", url) == is_secret


@pytest.mark.parametrize(
    "secret",
    [
        "--hf-token {}",
        "--api_key={}",
        "--wandb-key {}",
        '--settings {{"api_key":"{}"}}',
        "+logger.api_key={}",
        "--service-key Zx81Qm{}",
        "--db postgres://user:{}@host/db",
    ],
)
def test_a_secret_argument_is_split_off_and_comes_back(secret, monkeypatch):
    plain = "--pad-token <pad> --label-key train2017 token z --max-token 2048 --use-auth-token --x"
    for words in (f"{plain} {secret}".format("hush").split(), ["-c", secret.format("hush")]):
        masked, variables = split_off_secrets(words)
        assert "hush" not in str(masked)
        assert len(variables) == 1
        monkeypatch.setenv(*variables.popitem())
        assert with_secrets(masked) == words
        assert split_off_secrets(masked) == (masked, {})


def test_inherited_secrets_are_masked_and_numbers_and_words_are_left(monkeypatch):
    given = {"HF_TOKEN": "hf_Zx81", "MAX_TOKEN": "2048", "LABEL_KEY": "loss", "PIN": "4711"}
    for name, value in {**given, "DB_PASSWORD": "postgres", SECRETS_VARIABLE: "PIN"}.items():
        monkeypatch.setenv(name, value)
    plain = "loss 0.2048 at 2048 of 47110, 0.4711 in postgres"
    assert mask(f"{plain} hf_Zx81 4711") == f"{plain} {REDACTED} {REDACTED}"
