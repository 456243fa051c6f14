import os
import uuid

import pytest
from support.browser import checked_page, chromium
from support.servers import program, reserved_port
from support.site import KEY_ID, SECRET_KEY, s3_client
from ui.stores import dashboard


def installed(variable):
    return os.environ.get(variable) or pytest.skip("`make test-services` runs this")


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    words = [installed("TEST_MINIO"), "server", tmp_path_factory.mktemp("minio"), "--address"]
    own = {"ROOT_USER": KEY_ID, "ROOT_PASSWORD": SECRET_KEY, "UPDATE": "off", "BROWSER": "off"}
    variables = {f"MINIO_{name}": value for name, value in own.items()}
    with reserved_port() as port, program([*words, f"127.0.0.1:{port}"], port, **variables) as url:
        yield url


@pytest.fixture
def bucket(minio, monkeypatch):
    """The name of a new one, on a real S3 server that the usual variables point to."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    s3_client(minio).create_bucket(Bucket=(name := f"b-{uuid.uuid4().hex[:8]}"))
    return name


@pytest.fixture
def mlflow_server(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    words = [installed("TEST_MLFLOW"), "server", "--workers", 1]
    words += ["--backend-store-uri", f"sqlite:///{tmp_path}/db"]
    words += ["--artifacts-destination", tmp_path / "artifacts"]
    variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with reserved_port() as port, program([*words, "--port", port], port, **variables) as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with checked_page(browser) as page:
        yield page


@pytest.fixture
def visit(page):
    """Call it with a view, such as `runs`, to open that in a dashboard of the test's store."""
    with dashboard() as server:
        yield lambda view: page.goto(f"{server.address}#/{view}")
