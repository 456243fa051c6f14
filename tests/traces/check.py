"""Exit 0 if and only if the importable `determined` reproduces the recorded traces.

usage: python check.py [TRACE.json ...]     (default: every file in traces/)
"""

import json
import math
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

HERE = pathlib.Path(__file__).resolve().parent
LEG_TIMEOUT_SECONDS = 180


class LegFailed(Exception):
    pass


def launcher(ranks):
    if ranks == 1:
        return [sys.executable]
    options = [f"--nproc_per_node={ranks}", "--standalone", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def execute(command, cwd, env):
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=cwd, env=env, stdout=log, stderr=log)
        try:
            problem = process.wait(LEG_TIMEOUT_SECONDS) and f"exit status {process.returncode}"
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun passes this on to its workers
            try:
                process.wait(45)
            except subprocess.TimeoutExpired:
                process.kill()
            problem = f"no result after {LEG_TIMEOUT_SECONDS} s"
        if problem:
            log.seek(0)
            raise LegFailed(f"{problem}\n{log.read()[-3000:]}")


def run(legs, root):
    """Run the legs in order under the empty folder `root`; return events[leg][rank]."""
    work = root / "work"
    work.mkdir()
    for name in ("trial.py", "run_leg.py"):
        shutil.copy(HERE / name, work)
    env = {**os.environ, "XDG_DATA_HOME": str(root / "data"), "OMP_NUM_THREADS": "1"}
    env["CUDA_VISIBLE_DEVICES"] = ""
    if env.get("PYTHONPATH"):  # the legs run in another directory
        paths = env["PYTHONPATH"].split(os.pathsep)
        env["PYTHONPATH"] = os.pathsep.join(str(pathlib.Path(path).resolve()) for path in paths)
    if sys.platform == "linux":
        env.setdefault("GLOO_SOCKET_IFNAME", "lo")
    events, checkpoint_ids = [], []
    for number, leg in enumerate(legs):
        leg, ranks, out = dict(leg), leg.get("ranks", 1), root / f"leg{number}"
        out.mkdir()
        if "resume_from" in leg:
            if leg["resume_from"] >= len(checkpoint_ids):
                raise LegFailed(f"the previous leg wrote only {len(checkpoint_ids)} checkpoints")
            leg["latest_checkpoint"] = checkpoint_ids[leg["resume_from"]]
        if "load" in leg:
            leg["load"] = str(shutil.copytree(HERE / leg["load"], out / "checkpoint"))
        (out / "leg.json").write_text(json.dumps(leg))
        execute([*launcher(ranks), "run_leg.py", str(out / "leg.json"), str(out)], work, env)
        try:
            results = [json.loads((out / f"{rank}.json").read_text()) for rank in range(ranks)]
        except FileNotFoundError:
            raise LegFailed("a rank exited before fit() returned") from None
        events.append([result["events"] for result in results])
        checkpoint_ids = results[0]["checkpoint_ids"]
    return events


def same(want, got):
    if isinstance(want, dict):
        keys_match = isinstance(got, dict) and want.keys() == got.keys()
        return keys_match and all(same(want[key], got[key]) for key in want)
    if isinstance(want, list):
        return isinstance(got, list) and len(want) == len(got) and all(map(same, want, got))
    if type(want) in (int, float) and type(got) in (int, float):
        return math.isclose(want, got, rel_tol=1e-6, abs_tol=1e-9)
    return type(want) is type(got) and want == got


def first_difference(want, got):
    for leg, (want_ranks, got_ranks) in enumerate(zip(want, got, strict=True)):
        for rank, (expected, actual) in enumerate(zip(want_ranks, got_ranks, strict=True)):
            for index, (a, b) in enumerate(
                zip([*expected, "the end"], [*actual, "the end"], strict=False)
            ):
                if not same(a, b):
                    return f"leg {leg}, rank {rank}, event {index}\n  want {a}\n  got  {b}"
    return None


def main():
    paths = [pathlib.Path(arg) for arg in sys.argv[1:]] or sorted(HERE.glob("traces/*.json"))
    failures = 0
    for path in paths:
        trace = json.loads(path.read_text())
        with tempfile.TemporaryDirectory() as root:
            try:
                problem = first_difference(trace["events"], run(trace["legs"], pathlib.Path(root)))
            except LegFailed as error:
                problem = str(error)
        print(f"FAIL {path.stem}: {problem}" if problem else f"ok   {path.stem}", flush=True)
        failures += bool(problem)
    print(f"{len(paths) - failures} of {len(paths)} traces reproduced")
    return 1 if failures or not paths else 0


if __name__ == "__main__":
    sys.exit(main())
