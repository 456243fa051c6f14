"""The dashboard shows a run on the cluster as it shows a local one."""

from support.cli import wait_for
from support.site import trainee
from ui.stores import dashboard


def test_a_run_on_the_cluster_is_followed_to_its_end_with_its_logs_and_metrics(cli, site):
    cli(*trainee("--on k8s --detach"))
    with dashboard() as ui:
        wait_for(lambda: ui.get("runs")["runs"][0]["state"] == "Succeeded", 240, pause=0.5)
        run = wait_for(lambda: not (run := ui.get("run", name="t"))["is_brief"] and run)
        assert site.namespace in run["cluster"]
        assert run["step"] == run["checkpoints"][-1]["step"] == 30
        lines = ui.get("logs", name="t", source="rank 0")["lines"]
        assert any("validation at step 30" in line["text"] for line in lines)
        curves = {(c["group"], c["name"]): c for c in ui.get("curves", name="t")["curves"]}
        assert curves["training", "loss"]["steps"] == list(range(1, 31))
        wait_for(lambda: not ui.get("models")["waiting"], pause=0.2)
        assert ui.get("models")["notices"] == []
