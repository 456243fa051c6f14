"""In Chromium: runs that were sent to a fake API server, with their store on a real S3 server."""

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from support.cli import wait_for, write
from support.fake_kube import FakeKube
from support.faulty_proxy import FaultyProxy
from support.servers import serving
from ui.stores import add_attempt, add_model, dashboard, training

import paceline
from paceline.client.overview import LastSeen
from paceline.store.logs import LogWriter
from paceline.store.metrics import MetricsWriter
from paceline.store.runs import Store, copy_folder
from paceline.ui import api


@pytest.fixture
def far(bucket, minio, tmp_path, monkeypatch):
    """The running run `t`. A proxy that can go down stands before each of its two servers."""
    with FakeKube(tmp_path) as kube, serving(FaultyProxy(minio)) as s3:
        config = kube.kubeconfig.read_text()
        server = re.search(r"http://127\.0\.0\.1:\d+", config)[0]
        with serving(FaultyProxy(server)) as cluster:
            kube.kubeconfig.write_text(config.replace(server, cluster.url))
            monkeypatch.setenv("KUBECONFIG", str(kube.kubeconfig))
            monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
            for name in ("_STATUS_SECONDS", "_LIST_SECONDS", "_MODELS_SECONDS", "_SLOW_SECONDS"):
                monkeypatch.setattr(api, name, 1)
            write("paceline.toml", '[profiles.default]\nform = "job"\nforward_credentials = false')
            url = f"s3://{bucket}/team"
            in_pods = {"AWS_ENDPOINT_URL": "http://s3:9000"}  # no pod runs, so nothing asks it
            run = paceline.submit(write("t.py", ""), on="k8s", name="t", store=url, env=in_pods)
            kube.run_pod(kube.add_pod(kube.get("Job", "t")))
            written = Store(tmp_path / "pod").run("t")
            add_attempt(written, 1, "failed", 2, "rank 1 was killed")
            MetricsWriter(written.metrics, 0, 0).write(training(2, [4.0, 3.0]))
            LogWriter(written.logs, "t-worker-0", 0, 1).write(["early", *["late"] * 1001])
            for part in written.folder.names():
                copy_folder(written.folder / part, run.files.folder / part)
            yield SimpleNamespace(url=url, run=run, s3=s3, cluster=cluster)


@pytest.mark.parametrize(
    ("found_by", "lost"),
    [
        ("entry", "cluster"),
        ("url", "s3"),
        pytest.param("entry", "s3", marks=pytest.mark.thorough),
        pytest.param("url", "cluster", marks=pytest.mark.thorough),
    ],
)
def test_a_run_is_shown_as_last_seen_during_an_outage(
    page, far, monkeypatch, tmp_path, found_by, lost
):
    if found_by == "url":  # as a teammate sees it
        monkeypatch.setenv("PACELINE_HOME", str(tmp_path / "teammate"))
    with dashboard(far.url if found_by == "url" else None) as server:
        page.goto(server.address)
        expect(page.locator("tbody")).to_contain_text("default")  # its namespace
        page.get_by_role("link", name="t", exact=True).click()
        expect(page.locator(".last")).to_have_text("3.5000")
        expect(page.locator(".below")).to_have_text("rank 1 was killed")
        page.get_by_label("Filter lines").fill("early")
        expect(page.locator(".entry .text")).to_have_text(["early"])

        getattr(far, lost).is_down = True
        notice = page.locator("main .notice", has_text="shown as last seen")
        expect(notice).to_be_visible(timeout=60_000)
        expect(page.locator(".last")).to_have_text("3.5000")
        page.go_back()
        expect(page.locator("h1")).to_have_text("Runs")
        expect(notice).to_be_visible(timeout=60_000)
        expect(page.locator("a.name")).to_have_text(["t"])
        getattr(far, lost).is_down = False
        expect(page.locator(".notice")).to_have_count(0, timeout=60_000)


def test_an_idle_page_reads_the_models_in_a_bucket_and_leaves_a_claim_alone(
    page, visit, monkeypatch, tmp_path
):
    reads = {"claim://runs in far/team": 0, "s3://runs": 0}

    def counted(label):
        def store():
            reads[label] += 1
            return Store(tmp_path / "remote")

        return store

    def poll():
        with page.expect_response(lambda response: "/api/models" in response.url):
            page.clock.fast_forward(3000)

    monkeypatch.setattr(LastSeen, "remote_stores", lambda _: {k: counted(k) for k in reads})
    monkeypatch.setattr(api, "_MODELS_SECONDS", 0)
    page.clock.install()
    add_model("net")
    visit("models")
    expect(page.locator(".version")).to_have_count(1)
    with page.expect_response(lambda response: "idle" in response.url):
        page.clock.fast_forward(61_000)
    claim, bucket = reads.values()
    wait_for(lambda: poll() or reads["s3://runs"] > bucket + 2)
    assert reads["claim://runs in far/team"] == claim
    page.mouse.move(50, 50)
    wait_for(lambda: poll() or reads["claim://runs in far/team"] > claim)
