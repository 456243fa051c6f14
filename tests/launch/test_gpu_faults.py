"""What a run says of a GPU's faults, from the lines that torch and the driver print."""

from types import SimpleNamespace

import pytest

from paceline.job.plan import Plan, Program
from paceline.launch import bootstrap
from paceline.launch.diagnosis import first_cause
from paceline.launch.ranks import RankOutput
from paceline.store.attempts import PodReport, RankError, RankReport

ASSERTION = (
    "/pytorch/aten/src/ATen/native/cuda/Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: "
    "block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed."
)
TIMEOUT = (
    "[rank0]:[E ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=2, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for "
    "600013 milliseconds before timing out."
)
WAITED = {"exit_code": -6, "nccl_timeout": "ALLREDUCE"}


def cause(*ranks, hung=None):
    reports = [RankReport(number, "pod", 7, **fields) for number, fields in enumerate(ranks)]
    return first_cause([PodReport(reports)], hung)


def raised(summary):
    return {"exit_code": 1, "error": RankError(1.0, summary, "Traceback", "a.py:1")}


def test_the_first_complaint_is_kept_and_all_output_is_passed_on():
    logged = []
    output = RankOutput(SimpleNamespace(write=logged.extend))
    output.write(
        lines := ["Assertion `x` failed", ASSERTION, ASSERTION.replace("250", "9"), TIMEOUT]
    )
    assert output.assertion == "Assertion `t >= 0 && t < n_classes` failed (Loss.cu:250)"
    assert (output.timed_out, output.waited_seconds, logged) == ("ALLREDUCE", 600, lines)


@pytest.mark.parametrize("end", [{"exit_code": -6}, raised("CUBLAS_STATUS_EXECUTION_FAILED")])
def test_a_device_side_assert_comes_before_whatever_followed_from_it(end):
    found = cause(WAITED, {**end, "gpu_assertion": "Assertion `t >= 0` failed"})
    assert found.message.startswith("rank 1 (pod pod) hit a device-side assert at step 7: Assert")
    assert "CUDA_LAUNCH_BLOCKING=1" in found.message and found.place


@pytest.mark.parametrize(
    ("summary", "advice"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "Lower the batch size"),
        ("RuntimeError: CUDA error: an illegal memory access", "CUDA_LAUNCH_BLOCKING=1"),
        ("put_ does not have a deterministic implementation", "without --deterministic"),
    ],
)
def test_an_error_of_the_gpu_comes_with_what_to_do(summary, advice):
    assert advice in cause(raised(summary), WAITED).message


def test_a_timeout_of_nccl_blames_a_rank_that_did_not_wait():
    assert cause(WAITED, {}, WAITED, hung=600).message.startswith(
        "NCCL timed out in ALLREDUCE: rank 1 (pod pod) is the odd one out"
    )
    assert "rank 1 (pod pod) was killed by SIGKILL" in cause(WAITED, {"exit_code": -9}).message
    assert "on every rank" in cause(WAITED, WAITED, hung=600).message


def test_a_hang_is_a_kernels_only_if_no_gpu_is_idle():
    busy = {"gpu_is_busy": True}
    assert "a kernel is stuck" in cause(busy, hung=300).message
    on_the_host = cause(busy, {}, busy, hung=300)
    assert on_the_host.rank == 1 and "kernel" not in on_the_host.message


@pytest.mark.parametrize(
    ("line", "forks"),
    [
        ('os.environ["OMP_NUM_THREADS"] = "4"', False),
        ("os.environ.setdefault('TORCH_LOGS', 'recompiles')", False),
        ('os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"', False),
        ('os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"', True),
        ('os.environ["CUDA_VISIBLE_DEVICES"] = "1"', True),
        ('if os.environ["OMP_NUM_THREADS"] == "1": pass', True),
    ],
)
def test_a_script_that_configures_the_import_of_torch_is_not_forked(tmp_path, line, forks):
    (tmp_path / "t.py").write_text(line)
    assert bootstrap.can_fork(Plan(Program("script", "t.py"), str(tmp_path), seed=0)) == forks


def test_a_launcher_that_has_opened_the_driver_does_not_fork(tmp_path, monkeypatch):
    monkeypatch.setattr(bootstrap.hardware, "_DEVICES", (str(tmp_path / "driver"),))
    plan = Plan(Program("module", "t"), ".", seed=0)
    assert bootstrap.can_fork(plan)
    with (tmp_path / "driver").open("w"):
        assert not bootstrap.can_fork(plan)
