"""How the operator's cost grows with the number of jobs. `make bench-operator` runs this.

Jobs of one Master and three Workers, whose pods no node takes, are added one after another.
"""

import os
import re
import statistics
import subprocess
import threading
import time
from collections import defaultdict

from paceline.kube.api import Cluster
from paceline.operator.installation import DEFAULT_NAMESPACE, Installation, install

LEVELS, SAMPLED, PODS, QUIET_SECONDS = (50, 250, 500), 50, 4, 30
NAMESPACE = "bench"
PROBE = """
import urllib.request as r
print(r.urlopen('http://127.0.0.1:8081/metrics').read().decode(), open('/proc/1/status').read())
print('ticks', sum(map(int, open('/proc/1/stat').read().split()[13:15])))
"""


def job(name):
    pod = {"containers": [{"name": "pytorch", "image": "none"}], "nodeSelector": {"zone": "none"}}
    counts = {"Master": 1, "Worker": PODS - 1}
    specs = {kind: {"replicas": n, "template": {"spec": pod}} for kind, n in counts.items()}
    return {
        "kind": "PyTorchJob",
        "metadata": {"name": name},
        "spec": {"pytorchReplicaSpecs": specs},
    }


def readings():
    """The operator's writes apart from its Lease, its CPU seconds, and its peak memory in MB."""
    words = ["kubectl", "--context", os.environ["TEST_CONTEXT"], "-n", DEFAULT_NAMESPACE, "exec"]
    text = subprocess.check_output(
        [*words, "deploy/paceline-operator", "--", "python3", "-c", PROBE], text=True
    )
    requests = re.findall(r'method="(\w+)",resource="(\w*)"} (\d+)', text)
    writes = sum(int(n) for method, kind, n in requests if method != "GET" and kind != "leases")
    ticks, peak = (int(re.search(rf"{key}\s+(\d+)", text)[1]) for key in ("ticks", "VmHWM:"))
    return writes, ticks / os.sysconf("SC_CLK_TCK"), peak * 1024 / 1e6


def settled():
    """Once the events that follow the last job have been sent."""
    before, now = None, readings()
    while before is None or now[0] != before[0]:
        time.sleep(5)
        before, now = now, readings()
    return now


def main():
    cluster = Cluster(os.environ["TEST_CONTEXT"], NAMESPACE)
    install(cluster, Installation("paceline-operator:1", DEFAULT_NAMESPACE, None))
    cluster.create({"kind": "Namespace", "metadata": {"name": NAMESPACE}})
    while not cluster.get("ServiceAccount", "default"):
        time.sleep(0.1)
    made = defaultdict(lambda: threading.Semaphore(0))
    since = cluster.json("GET", cluster.path("Pod"), "list pods")["metadata"]

    def watch():
        for change, pod in cluster.watch(cluster.path("Pod"), since, 3600):
            if change == "ADDED":
                made[pod["metadata"]["labels"]["job-name"]].release()

    threading.Thread(target=watch, daemon=True).start()
    count, (_, cpu, memory) = 0, settled()
    print(f"at rest: {memory:.0f} MB")
    print("jobs  median s  95th % s  CPU ms a job  peak MB  writes when quiet  CPU % when quiet")
    for level in LEVELS:
        waits = []
        for number in range(count, level):
            arrivals, began = made[f"job-{number}"], time.monotonic()
            cluster.create(job(f"job-{number}"))
            if not all(arrivals.acquire(timeout=60) for _ in range(PODS)):
                raise SystemExit(f"job-{number} has not got its pods")
            waits.append(time.monotonic() - began)
        writes, spent, _ = settled()
        time.sleep(QUIET_SECONDS)
        later_writes, later_spent, memory = readings()
        last = waits[-SAMPLED:]
        print(
            f"{level:4}  {statistics.median(last):8.2f}  "
            f"{statistics.quantiles(last, n=20)[-1]:8.2f}  "
            f"{1000 * (spent - cpu) / (level - count):12.0f}  {memory:7.0f}  "
            f"{later_writes - writes:17}  {100 * (later_spent - spent) / QUIET_SECONDS:16.1f}",
            flush=True,
        )
        count, cpu = level, later_spent


if __name__ == "__main__":
    main()
