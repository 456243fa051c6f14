"""Real faults of a GPU, and what the run says of them."""

from support.cli import write

LOOP = """
import torch
from paceline.pytorch import Loop

loop = Loop()
model = loop.wrap_model(torch.nn.Embedding(10, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = torch.utils.data.DataLoader(torch.arange(10).repeat(10), 10)
for _ in loop.epochs(1, keep=[optimizer]):
    for batch in loop.batches(loader):
        if loop.step == 5:
            {mishap}
        loss = model(batch).sum()
        loss.backward()
        optimizer.step()
        print(loss.item())
"""


def cause_of(cli, script, *flags):
    cli("run", write("t.py", script), "--name", "t", "--max-restarts", "0", *flags, status=1)
    return cli.json("describe", "t")["cause"]


def test_out_of_memory(cli):
    cause = cause_of(cli, LOOP.format(mishap="torch.empty(2**40, device='cuda')"))
    assert "CUDA out of memory" in cause["message"] and "Lower the batch size" in cause["message"]


def test_a_device_side_assert(cli):
    message = cause_of(cli, LOOP.format(mishap="batch += 10"))["message"]
    assert "hit a device-side assert" in message and "Assertion `" in message


def test_a_stuck_kernel(cli):
    cause = cause_of(cli, LOOP.format(mishap="torch.cuda._sleep(10**11)"), "--hang-timeout", "5")
    assert cause["kind"] == "hang" and "a kernel is stuck" in cause["message"]


def test_a_timeout_of_nccl_blames_the_rank_that_did_not_come(cli):
    script = """
        import datetime, os, time
        import torch, torch.distributed as dist

        def dawdle():
            time.sleep(3600)

        rank = os.environ["RANK"]
        os.environ.update(NCCL_HOSTID=rank, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=15))
        for step in range(2):
            if step and rank == "1":
                dawdle()
            dist.all_reduce(value := torch.ones(1, device="cuda"))
            print(value.item())
    """
    cause = cause_of(cli, script, "--nproc", "2")
    assert cause["message"].startswith("NCCL timed out in ALLREDUCE: rank 1")
    assert "in dawdle" in cause["traceback"]


def test_nccl_waits_longer_than_the_watch_and_cpu_tensors_have_a_backend(cli):
    script = """
        import os, torch, torch.distributed as dist
        from paceline.pytorch import Loop

        os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo")
        if os.environ["OWN_GROUP"]:
            dist.init_process_group("nccl")
        loop = Loop()
        model = loop.wrap_model(torch.nn.Linear(1, 1))
        scale = torch.nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": [scale]}], 0.1)
        for _ in loop.epochs(1, keep=[optimizer]):
            for batch in loop.batches(torch.utils.data.DataLoader(torch.ones(8, 1), 4)):
                (model(batch).sum() * scale).backward()
                optimizer.step()
        print("waits", dist.group.WORLD._get_backend(loop.device).options._timeout)
    """
    write("t.py", script)
    for own_group in ("", "1"):
        flags = ["--nproc", "2", "--hang-timeout", "360", "--env", f"OWN_GROUP={own_group}"]
        assert "waits 1:00:00" in cli("run", "t.py", *flags)
