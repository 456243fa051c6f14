import pytest

from paceline.serving import model, registration


@pytest.fixture
def quick_check(monkeypatch):
    """Registration checks in this process, which saves the seconds of importing torch."""
    monkeypatch.setattr(registration, "check_in_fresh_process", model.write_signature)


@pytest.fixture
def user_profile():
    """None, so that runs capture their graphs."""
