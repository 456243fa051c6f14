"""Jobs on a cluster whose bucket or whose machines let them down."""

import itertools
import time

import pytest
from support.cli import write
from support.site import wait_for_line

import paceline

PACED = """
    import hashlib, os, sys, time, torch
    from paceline.pytorch import Batch, Loop

    loop = Loop(checkpoint_period=Batch(100), metric="loss")
    model = loop.wrap_model(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    data = torch.utils.data.TensorDataset(torch.arange(1600.0).sin().view(200, 8))
    rows = torch.utils.data.DataLoader(data, 4, shuffle=True)
    for epoch in loop.epochs(90):
        for (x,) in loop.batches(rows):
            optimizer.zero_grad()
            (loss := (model(x) - x[:, :1]).square().mean()).backward()
            optimizer.step()
            loop.log(loss=loss)
            time.sleep(float(sys.argv[1]))
        loop.validate(rows, lambda batch: {"loss": model(batch[0]).square().mean()})
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    print("bits", hashlib.sha256(weights).hexdigest())
"""


@pytest.mark.thorough
@pytest.mark.timeout(1200)
def test_a_job_trains_through_an_outage_throttling_and_rotated_keys(cli, faulty_s3, rotate_keys):
    def outcome(run):
        bits = [line.text for line in run.logs() if line.text.startswith("bits")]
        return bits, [(r.group, r.step, r.metrics, r.per_step) for r in run.metrics()]

    start = ["run", write("t.py", PACED), "--nodes", 2, "--seed", 1]
    cli(*start, "--name", "undisturbed", "--", 0)
    cli(*start, "--on", "k8s", "--detach", *faulty_s3.flags.split(), "--", 0.1)
    run = paceline.get_run("t")
    wait_for_line(run, "validation at step")
    faulty_s3.set(is_down=True)
    time.sleep(300)  # the outage itself
    faulty_s3.set(is_down=False, share_of_503=0.3)
    wait_for_line(run, "has caught up with checkpoints")
    rotate_keys("t-launch-1")
    run = paceline.get_run("t")
    assert run.status().step < 4400

    assert run.wait(500).state == "Succeeded"
    assert len(run.files.attempts.history()) == 1
    assert outcome(run) == outcome(paceline.get_run("undisturbed"))
    assert max(b.time - a.time for a, b in itertools.pairwise(run.metrics())) < 15
    assert run.checkpoints()[-1].step == 4500
    assert "s behind with this pod's logs and metrics" in cli("logs", "t")


UNLUCKY = """
    import os, pathlib, signal, time
    output, rank = pathlib.Path(os.environ["PACELINE_OUTPUT"]), os.environ["RANK"]
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    print("on", os.environ["PACELINE_NODE_NAME"], "after", attempt)
    print("sees", *sorted(each.name for each in output.glob(f"{attempt - 1}-*")))
    (output / f"{attempt}-{rank}").touch()
    if attempt < 2:
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        os.kill(os.getpid(), signal.SIGSEGV) if rank == "1" else time.sleep(600)
"""


@pytest.mark.xdist_group("drains")
@pytest.mark.thorough
def test_a_pod_leaves_a_bad_node_and_every_pod_sees_the_others_output(cli, s3):
    flags = f"--on k8s {s3} --nodes 2 --max-restarts 3 --detach".split()
    cli("run", write("t.py", UNLUCKY), *flags)
    run = paceline.get_run("t")
    assert run.wait(200).state == "Succeeded"
    said = [[line.text for line in run.logs() if line.rank == rank] for rank in (0, 1)]
    first, second, third = (text.split()[1] for text in said[1] if text.startswith("on "))
    assert first == second != third
    for texts in said:
        assert [text for text in texts if "sees" in text] == [
            "sees",
            "sees 0-0 0-1",
            "sees 1-0 1-1",
        ]
    assert f"Bad node: {first} was the first cause of a failure twice" in cli("describe", "t")
