"""The JSON that the page asks for. Nothing here waits long for a cluster."""

import collections
import functools
import threading
from collections.abc import Callable, Mapping

from paceline.client import list_runs
from paceline.client.locations import is_remote
from paceline.client.overview import LastSeen
from paceline.client.stores import chosen_store
from paceline.client.views import models_json, status_json
from paceline.common.records import Json
from paceline.errors import ClusterError, InvalidValue, NotFound, PacelineError, Unreachable
from paceline.job.status import RunStatus, describe_size
from paceline.store.curves import Span
from paceline.store.runs import Store
from paceline.ui.background import Latest, Pending, Tasks
from paceline.ui.open_runs import OpenRuns

TIMEOUT_SECONDS = 1.5
_STATUS_SECONDS, _LIST_SECONDS, _MODELS_SECONDS = 3.0, 10.0, 30.0
_SLOW_SECONDS = 5.0
_IN_A_ROW = ("name", "number", "state", "step", "total_steps", "trials", "restarts", "created")


class Api:
    def __init__(self, store: str | None) -> None:
        self._url = store
        self._local = None if is_remote(store) else LastSeen(store)
        self._label = str(self._local.store.folder) if self._local else str(store)
        self._opened, self._tasks = OpenRuns(store, self._identity), Tasks()
        self._listing = threading.Lock()
        self._remote_runs: Latest[tuple[list[RunStatus], list[str]]] = Latest(_LIST_SECONDS)
        self._clusters: dict[str, Latest[list[str]]] = collections.defaultdict(
            lambda: Latest(_STATUS_SECONDS)
        )
        self._remote_models: dict[str, Latest[list[Json]]] = collections.defaultdict(
            lambda: Latest(_MODELS_SECONDS)
        )

    def answer(self, topic: str, query: Mapping[str, str]) -> Json:
        """Raises Pending while a run's store keeps it waiting."""
        if topic == "runs":
            return self.runs()
        if topic == "models":
            return self._models()
        if topic not in ("run", "curves", "logs"):
            raise NotFound(f"there is no /api/{topic}. Ask for runs, run, curves, logs or models.")
        if not (name := query.get("name", "")).isprintable() or not 0 < len(name) < 200:
            raise InvalidValue("give the name of a run, as in ?name=train.")
        if topic == "run":
            return self._run(name)
        if topic == "logs":
            source = query.get("source") or None
            return self._ask((topic, name, source), lambda: self._opened.get(name).logs(source))
        span = _span(query)
        return self._ask(
            (topic, name, span), lambda: {"curves": self._opened.get(name).curves(span)}
        )

    def runs(self) -> Json:
        notices: list[str] = []
        if self._local:
            with self._listing:
                statuses = self._local.statuses(notices.append)
                notices += self._renew_those_on_clusters(statuses)
            is_waiting = False
        else:
            remote = self._remote_runs.look(self._list_remote_runs)
            statuses, errors = remote.value or ([], [])
            notices += [remote.error] if remote.error else errors
            is_waiting = remote.value is None and remote.error is None
        rows = [_row(status) for status in statuses]
        return {"store": self._label, "runs": rows, "notices": notices, "is_waiting": is_waiting}

    def _renew_those_on_clusters(self, statuses: list[RunStatus]) -> list[str]:
        """Asking for a status stores it on this machine, where the next listing finds it."""
        active, notices = collections.defaultdict(list), []
        for status in statuses:
            if status.cluster is not None and status.state.is_active:
                active[status.cluster].append(status.name)
        for cluster, names in active.items():
            seen = self._clusters[cluster].look(functools.partial(self._ask_cluster, names))
            if seen.error or seen.seconds_waited > _SLOW_SECONDS:
                why = seen.error or "it is slow to answer. Check the network."
                notices.append(f"The runs on {cluster} are shown as last seen: {why}")
            else:
                notices += seen.value or []
        return notices

    def _ask_cluster(self, names: list[str]) -> list[str]:
        notices = []
        for name in names:
            try:
                self._opened.get(name).status()
            except Unreachable:
                raise
            except PacelineError as error:
                notices.append(f"{name} is shown as last seen: {error}")
        return notices

    def _list_remote_runs(self) -> tuple[list[RunStatus], list[str]]:
        errors: list[str] = []
        return list_runs(self._url, lambda error: errors.append(str(error))), errors

    def _run(self, name: str) -> Json:
        try:
            return self._ask(("run", name), lambda: self._read_run(name))
        except (Pending, ClusterError) as error:
            if not (last := self._last_seen(name)) or last.cluster is None:
                raise
            why = str(error) or "the cluster has not answered yet."
            notice = f"{name} is shown as last seen: {why}"
            return {**_in_brief(last), "notice": notice, "is_pending": isinstance(error, Pending)}

    def _read_run(self, name: str) -> Json:
        run = self._opened.get(name)
        status = run.status()
        if status.is_waiting_for_pods:  # a helper pod might be in their way
            return _in_brief(status)
        return {**run.facts(status), "size": describe_size(status), "is_brief": False}

    def _models(self) -> Json:
        models: list[Json] = []
        notices, waiting = [], []
        stores: dict[str, Callable[[], Store]] = {
            self._label: lambda: chosen_store({"store": self._url}, to_write=False)
        }
        if self._local:
            stores = self._local.remote_stores()
            try:
                models += [{**each, "store": None} for each in models_json(self._local.store)]
            except PacelineError as error:
                notices.append(str(error))
        for label, store in stores.items():
            remote = self._remote_models[label].look(functools.partial(_models_in, store))
            models += [{**each, "store": label} for each in remote.value or ()]
            notices += [f"The models in {label} cannot be read: {remote.error}"] * bool(
                remote.error
            )
            waiting += [label] * remote.is_pending
        for model in models:
            run = str(model["about"].get("run") or "").partition(".")[0]
            status = self._last_seen(run)
            model["has_run"] = bool(status and status.created <= model["time"])
        return {"store": self._label, "models": models, "notices": notices, "waiting": waiting}

    def _ask(self, key: tuple[object, ...], work: Callable[[], Json]) -> Json:
        answer: Json = self._tasks.ask(key, work, TIMEOUT_SECONDS)
        return answer

    def _last_seen(self, name: str) -> RunStatus | None:
        if self._local:
            return self._local.status(name)
        statuses, _ = self._remote_runs.look(self._list_remote_runs).value or ([], [])
        return next((status for status in statuses if status.name == name), None)

    def _identity(self, name: str) -> object:
        if self._local:
            return self._local.identity(name)
        status = self._last_seen(name)
        return (name, status and status.created)


def _models_in(store: Callable[[], Store]) -> list[Json]:
    return models_json(store())


def _row(status: RunStatus) -> Json:
    reasons = [*(each.reason for each in status.problems), status.cause and status.cause.message]
    return {
        **{key: getattr(status, key) for key in (*_IN_A_ROW, "cluster", "goodput", "wall_seconds")},
        "size": describe_size(status),
        "why": (reasons[0] or "")[:200],
    }


def _in_brief(status: RunStatus) -> Json:
    return {**status_json(status), "size": describe_size(status), "is_brief": True}


def _span(query: Mapping[str, str]) -> Span:
    try:
        return Span(**{end: float(query[end]) for end in ("first", "last") if end in query})
    except ValueError:
        raise InvalidValue("first and last are steps, as in ?first=100&last=200.") from None
