import pytest

from paceline.masking import REDACTED, looks_secret, masked_arguments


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


def test_only_the_values_of_secret_flags_are_masked():
    words = "--hf-token {0} --api_key={0} --pad-token x --label-key y token z"
    assert masked_arguments(words.format("hush").split()) == words.format(REDACTED).split()
