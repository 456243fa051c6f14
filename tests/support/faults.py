"""The Fashion-MNIST example across two nodes, through every fault that a cluster brings."""

import os
import shutil
from pathlib import Path

import torch

import paceline
from support.cli import ROOT, wait_for, write

EXAMPLE = [
    *("run", "example/const.yaml", "example", "--nodes", "2", "--detach"),
    *("--env", "FASHION_MNIST_DIR=sample", "--config", "searcher.max_length={batches: 400}"),
]
APART = """
spec:
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector: {matchLabels: {paceline/run: fashion-mnist}}
"""


def copy_example():
    shutil.copytree(ROOT / "examples/fashion_mnist", "example")
    write("apart.yaml", APART)


def result_of(run):
    """The bytes of the last weights, and the metric history."""
    run.download("copy")
    file = Path("copy/checkpoints", run.checkpoints()[-1].id, "state_dict.pth")
    weights = torch.load(file)["models_state_dict"][0]
    history = [(r.group, r.step, r.metrics, r.per_step) for r in run.metrics()]
    return {name: value.numpy().tobytes() for name, value in weights.items()}, history


def train_through_faults(cli, site, flags):
    copy_example()
    cli(*EXAMPLE, *flags.split(), "--pod-patch", "apart.yaml")
    run = paceline.get_run("fashion-mnist")

    def training_pods(attempt):
        """By rank, once that attempt has made a step."""

        def look():
            status, history = run.status(), run.files.attempts.history()
            assert status.state.is_active, status
            pods = run.files.presences.read(launch=1).values()
            busy = [p for p in pods if p.attempt == len(history) and p.vitals and p.vitals.step]
            is_due = len(history) >= attempt and history[-1].end is None and len(busy) == 2
            return is_due and sorted(busy, key=lambda presence: presence.member.index)

        return wait_for(look, 240, pause=0.3)

    def node_of(presence):
        return next(pod.node for pod in run.status().pods if pod.name == presence.member.name)

    first, second = training_pods(1)
    assert node_of(first) != node_of(second)
    site.kubectl("delete", "pod", second.member.name, "--wait=false")

    first, second = training_pods(2)
    site.kubectl("exec", second.member.name, "--", "kill", "-9", second.rank_pids["1"])

    first, second = training_pods(3)  # the first hosts the rendezvous, and gets no time to save
    site.kubectl("exec", first.member.name, "--", "kill", "-9", first.pid)
    site.kubectl("delete", "pod", first.member.name, "--force", "--grace-period=0")

    first, second = training_pods(4)
    outcomes = ["preempted", "failed", "failed"]
    if os.environ.get("TEST_THROWAWAY"):
        node, own = node_of(second), f"paceline/id={run.files.read_job()['cluster']['id']}"
        try:
            site.kubectl("drain", node, "--delete-emptydir-data", "--pod-selector", own)
            assert node not in map(node_of, training_pods(5))
        finally:
            site.kubectl("uncordon", node)
        outcomes.append("preempted")

    assert run.wait(400).state == "Succeeded"
    described = cli.json("describe", "fashion-mnist")
    assert [attempt["outcome"] for attempt in described["attempts"]] == [*outcomes, "succeeded"]
    assert "rank 1" in described["attempts"][1]["cause"]
    assert "SIGKILL" in described["attempts"][1]["cause"]
    return result_of(run)
