"""Who may ask the dashboard, and the command that starts it."""

import re
import signal
import urllib.request

import psutil
import pytest
from support.cli import wait_for
from ui.stores import made_run

from paceline.errors import UsageError
from paceline.ui import server


@pytest.mark.parametrize("path", ["/", "/api/runs", "/api/models", "/api/logs"])
def test_nothing_of_the_store_is_shown_without_the_token(ui, path):
    for wrong in ("", "?token=", f"?token={ui.token[:-1]}", "?token=%C3%A9%FF"):
        response = ui.request(path + wrong)
        assert response.status == 401
        assert "address that `paceline ui` has printed" in response.text
    assert ui.request(path, Authorization="Bearer wrong").status == 401


def test_another_host_is_refused_even_with_the_token(ui):
    path = f"/api/runs?token={ui.token}"
    for host in ("example.test", "localhost.example.test", f"127.0.0.1:{ui.port}@x.test", ""):
        assert ui.request(path, Host=host).status == 403
        assert ui.request("/static/app.js", Host=host).status == 403
    for host in (f"localhost:{ui.port}", "127.0.0.1:9000"):  # the second is a forwarded port
        assert ui.request(path, Host=host).status == 200


def test_only_get_is_served(ui):
    for method in ("POST", "PUT", "DELETE", "PATCH", "OPTIONS", "HEAD"):
        response = ui.request(f"/api/runs?token={ui.token}", method)
        assert (response.status, response.headers["Allow"]) == (405, "GET")


def test_the_page_may_load_nothing_from_elsewhere(ui):
    headers = ui.request(f"/?token={ui.token}").headers
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    assert (headers["Referrer-Policy"], headers["Set-Cookie"]) == ("no-referrer", None)


def test_no_path_leads_out_of_the_static_files_or_the_runs(ui):
    made_run("train")
    assert ui.request(f"/static/../server.py?token={ui.token}").status == 404
    for name in ("..", "../runs/train/..", "train.1/../..", "/"):
        assert "no run is named" in ui.get("run", 404, name=name)["error"]


def test_a_wrong_question_is_told_the_right_one(ui):
    made_run("train")
    assert "Did you mean 'train'" in ui.get("run", 404, name="trian")["error"]
    assert "?name=" in ui.get("logs", 400, name="a\0")["error"]
    assert "?first=" in ui.get("curves", 400, name="train", first="x")["error"]
    assert "Ask for runs" in ui.get("nothing", 404)["error"]


def test_a_taken_port_is_an_error_only_if_it_was_asked_for(ui, monkeypatch):
    with pytest.raises(UsageError, match="leave out --port"):
        server.listen(ui.port, None)
    monkeypatch.setattr(server, "DEFAULT_PORT", ui.port)
    with server.listen(None, None) as other:
        assert other.server_address[1] != ui.port
        assert other.token != ui.token


def test_the_command_serves_on_loopback_without_torch_and_logs_no_request(cli):
    made_run("train")
    command = cli.start("ui", "--port", 0)
    try:
        address = wait_for(lambda: re.search(r"http://\S+(?=\n)", command.output))[0]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b'"train"' in opener.open(address.replace("/?", "/api/run?name=train&")).read()
        process = psutil.Process(command.process.pid)
        assert {c.laddr.ip for c in process.net_connections()} == {"127.0.0.1"}
        assert not [each for each in process.memory_maps() if "libtorch" in each.path]
    finally:
        command.process.send_signal(signal.SIGINT)
    assert command.finish() == f"The dashboard is at {address}\n"
