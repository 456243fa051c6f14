"""The operator's controller without its threads: a test decides when it works and time passes."""

from paceline.operator.controller import Controller
from paceline.operator.scheduling import Gang
from paceline.operator.service import check_can_serve


class FakeClock:
    def __init__(self):
        self.now = 1_700_000_000.0

    def time(self):
        return self.now

    monotonic = time


class SteppedOperator:
    """Its accessors are for the job named j, which `support.manifests.manifest` describes."""

    def __init__(self, kube, clock, gang_scheduler=None, watched=None):
        self._kube, self._clock, self.is_leader = kube, clock, True
        cluster, gang = kube.cluster(), Gang(gang_scheduler) if gang_scheduler else None
        check_can_serve(cluster, gang)
        self.controller = Controller(cluster, watched, gang, lambda: self.is_leader, clock)

    def refresh_caches(self):
        for informer in self.controller.informers:
            informer.relist()

    def sync(self):
        """Read the cluster, and run one pass for each job."""
        self.refresh_caches()
        self.wait(0)

    def settle(self):
        """Sync until a pass changes nothing."""
        for _ in range(10):
            start = len(self._kube.requests)
            self.sync()
            if all(verb == "list" for verb, _, _ in self._kube.requests[start:]):
                return
        raise AssertionError("the operator keeps writing")

    def wait(self, seconds):
        """Advance the clock, and run the passes that are then due, without reading the cluster."""
        self._clock.now += seconds
        while key := self.controller.queue.poll():
            self.controller.process(key)
        while not self.controller.events.pending.empty():
            self.controller.events.send_next()

    def start(self, job):
        """Add a job, and bring it and its pods to Running."""
        self._kube.add(job)
        self.sync()
        for name in self._kube.names("Pod"):
            self._kube.run_pod(name)
        self.sync()

    @property
    def status(self):
        return self._kube.get("PyTorchJob", "j").get("status", {})

    @property
    def state(self):
        return self.status["conditions"][-1]["type"]

    @property
    def message(self):
        return self.status["conditions"][-1]["message"]

    def pod_uids(self):
        return {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in self._kube.all("Pod")}

    def events(self, reason):
        """Return the type and the message of each event with this reason."""
        return sorted(
            (e["type"], e["message"]) for e in self._kube.all("Event") if e["reason"] == reason
        )
