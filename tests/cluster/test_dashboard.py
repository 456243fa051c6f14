"""The dashboard shows a run on the cluster as it shows a local one."""

from playwright.sync_api import expect
from support.browser import card, checked_page, chromium
from support.cli import wait_for
from support.site import trainee
from ui.stores import dashboard


def test_a_run_on_the_cluster_is_followed_to_its_end_with_its_logs_and_metrics(
    cli, site, on_a_store
):
    cli(*trainee(f"{on_a_store} --detach", mishaps=[["raise", 0, 7]]))
    with dashboard() as ui, chromium() as browser, checked_page(browser) as page:
        page.goto(ui.address)
        page.get_by_role("link", name="t", exact=True).click()
        expect(page.locator(".title .badge")).to_have_text("Succeeded", timeout=240_000)
        expect(page.locator(".title")).to_contain_text(site.namespace)
        expect(card(page, "Checkpoints").locator("tr", has_text="latest")).to_contain_text("30")
        expect(page.locator(".below")).to_contain_text("raised in step 8: ZeroDivisionError")
        loss = page.locator(".chart", has=page.get_by_label("training loss by step"))
        expect(loss.locator(".dot")).to_have_count(30)
        expect(loss.locator(".mark text")).to_have_text("restart")
        page.get_by_label("Filter lines").fill("validation at step 30")
        expect(page.locator(".entry")).to_have_count(1)
        wait_for(lambda: not ui.get("models")["waiting"], pause=0.2)
        assert ui.get("models")["notices"] == []
