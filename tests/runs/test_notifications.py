import os
from pathlib import Path

import pytest
from support.cli import wait_for, write
from support.servers import reserved_port, webhook

import paceline
from paceline.errors import UsageError
from paceline.job.notification import URL_VARIABLE, notify
from paceline.job.status import Cause, State

SCRIPT = """
    import os, sys, time
    print("posting to", os.environ.get("PACELINE_NOTIFY_URL"), flush=True)
    if sys.argv[1] == "fail":
        raise ValueError("<!channel> " + os.environ["PACELINE_NOTIFY_URL"])
    time.sleep(3600 * (sys.argv[1] == "wait"))
"""


def test_each_way_of_coming_to_rest_is_posted_once_and_the_url_is_stored_nowhere(cli):
    with webhook() as hook:
        url = f"{hook.url}/services/dummy-hook-path"
        cli("run", write("t.py", SCRIPT), "--notify", url, "--paused", "--", "wait")
        run = paceline.get_run("t").resume(notify=url)
        wait_for(lambda: list(run.logs()))
        run.stop()
        cli("resume", "t", "--notify", url, "--", "fail", status=1)
        assert "--notify is never stored" in cli("resume", "t", "--", "end")
        cli("resume", "t", "--notify", url)
    assert [each["state"] for each in hook.messages] == ["Suspended", "Failed", "Succeeded"]
    assert "ValueError: &lt;!channel&gt; ********" in hook.messages[1]["text"]
    assert hook.messages[2]["text"] == "t Succeeded."
    files = filter(Path.is_file, Path(os.environ["PACELINE_HOME"]).rglob("*"))
    assert not any(b"dummy-hook-path" in file.read_bytes() for file in files)


@pytest.mark.parametrize(
    ("statuses", "tries", "trouble"), [([503], 2, None), ([404], 1, "404"), ([302], 1, "302")]
)
def test_a_busy_webhook_is_tried_again_and_a_refusal_is_named(
    statuses, tries, trouble, monkeypatch
):
    with webhook(*statuses) as hook:
        monkeypatch.setenv(URL_VARIABLE, hook.url)
        said = notify("t", State.FAILED, 3, Cause("exit", "it broke\nin detail"))
    message = {"text": "t Failed at step 3: it broke", "run": "t", "state": "Failed", "step": 3}
    assert hook.messages == [message] * tries
    assert trouble in said if trouble else said is None


@pytest.mark.thorough
def test_a_webhook_that_is_down_does_not_fail_the_run(cli):
    with reserved_port() as port:
        url = f"http://127.0.0.1:{port}/hook"
        assert "has not taken the message" in cli("run", write("t.py", ""), "--notify", url)


@pytest.mark.parametrize("url", ["hooks.test/hush", "file:///hush", "https://a:hush@h.test/", ""])
def test_what_is_no_webhook_is_refused_without_being_repeated(url):
    with pytest.raises(UsageError, match="no URL of a webhook") as refusal:
        paceline.submit(write("t.py", ""), notify=url)
    assert "hush" not in str(refusal.value)
