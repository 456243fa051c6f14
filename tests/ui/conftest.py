import pytest
from ui.stores import dashboard


@pytest.fixture
def ui():
    with dashboard() as visitor:
        yield visitor
