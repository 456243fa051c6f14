"""The JSON that the page asks for. Nothing here waits long for a cluster."""

import collections
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from paceline.client import list_runs
from paceline.client.locations import is_remote
from paceline.client.overview import LastSeen
from paceline.client.stores import chosen_store
from paceline.client.views import models_json, status_json
from paceline.common.console import without_escapes
from paceline.common.records import Json
from paceline.errors import ClusterError, InvalidValue, NotFound, PacelineError, Unreachable
from paceline.job.plan import CLAIM_SCHEME
from paceline.job.status import RunStatus, describe_size, describe_state
from paceline.store.curves import Span
from paceline.store.runs import Store
from paceline.ui.background import Latest, Pending, Tasks
from paceline.ui.open_runs import OpenRuns, split_ref, stamp_of

TIMEOUT_SECONDS = 1.5
_STATUS_SECONDS, _LIST_SECONDS, _MODELS_SECONDS = 3.0, 10.0, 10.0
_SLOW_SECONDS = 5.0
_LARGEST_IN_JAVASCRIPT = 2**53 - 1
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
            return self.runs(is_idle="idle" in query)
        if topic == "models":
            return self._models(is_idle="idle" in query)
        if topic not in ("run", "curves", "logs"):
            raise NotFound(f"there is no /api/{topic}. Ask for runs, run, curves, logs or models.")
        if not (ref := query.get("name", "")).isprintable() or not 0 < len(ref) < 200:
            raise InvalidValue("give the name of a run, as in ?name=train.")
        if topic == "run":
            return self._run(ref)
        if topic == "logs":
            wanted = query.get("source") or None, query.get("word", "")
            return self._ask((topic, ref, wanted), lambda: self._opened.get(ref).logs(*wanted))
        span = _span(query)
        return self._ask((topic, ref, span), lambda: self._opened.get(ref).curves(span))

    def runs(self, *, is_idle: bool = False) -> Json:
        notices: list[str] = []
        if self._local:
            with self._listing:
                statuses = self._local.statuses(notices.append)
                notices += self._renew_those_on_clusters(statuses)
            is_waiting = False
        else:
            before, _ = self._remote_runs.value or ([], [])
            renews = _may_read(self._label, is_idle) or any(s.state.is_active for s in before)
            remote = self._remote_runs.look(self._list_remote_runs, renews=renews)
            statuses, errors = remote.value or ([], [])
            notices += errors
            if remote.error and statuses:
                notices.insert(0, f"The runs are shown as last seen: {remote.error}")
            elif remote.error:
                notices.append(remote.error)
            is_waiting = not remote.has_answered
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
        errors: list[PacelineError] = []
        statuses = list_runs(self._url, errors.append)
        notices = list(dict.fromkeys(map(str, errors)))
        if outage := next((each for each in errors if isinstance(each, Unreachable)), None):
            before, _ = self._remote_runs.value or ([], [])
            listed = {status.name for status in statuses}
            if missing := [status for status in before if status.name not in listed]:
                notices[notices.index(str(outage))] = f"Some runs are shown as last seen: {outage}"
                statuses += missing
        return statuses, notices

    def _run(self, ref: str) -> Json:
        try:
            return self._ask(("run", ref), lambda: self._read_run(ref))
        except (Pending, ClusterError) as error:
            name, stamp = split_ref(ref)
            last = self._last_seen(name)
            if not last or last.cluster is None or stamp not in (None, stamp_of(last)):
                raise
            why = str(error) or "the cluster has not answered yet."
            return {
                **self._for_a_page(last, status_json(last), stamp_of(last)),
                "is_brief": True,
                "notice": f"{name} is shown as last seen: {why}",
                "is_pending": isinstance(error, Pending),
            }

    def _read_run(self, ref: str) -> Json:
        run = self._opened.get(ref)
        status = run.status()
        is_brief = status.is_waiting_for_pods  # a helper pod might be in their way
        facts = status_json(status) if is_brief else run.facts(status)
        return {**self._for_a_page(status, facts, run.stamp()), "is_brief": is_brief}

    def _for_a_page(self, status: RunStatus, facts: Json, stamp: str) -> Json:
        facts = _converted(facts, _exact_in_javascript)
        for key in facts.keys() & {"cause", "attempts"}:
            facts[key] = _converted(facts[key], _plain)
        for trial in facts.get("ranking") or ():
            trial.update(ref=f"{trial['name']}@{stamp}", cause=_plain(trial["cause"]))
        if parent := facts.get("parent"):
            parent["ref"] = self._ref_as_of(parent["run"], status.created)
        return {**facts, **_described(status, stamp)}

    def _ref_as_of(self, name: str, time: float, *, renews: bool = True) -> str | None:
        """Return the ref of the run or trial that had this name at `time`, while it exists."""
        status = self._last_seen(name.partition(".")[0], renews=renews)
        return f"{name}@{stamp_of(status)}" if status and status.created <= time else None

    def _models(self, *, is_idle: bool) -> Json:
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
            remote = self._remote_models[label].look(
                functools.partial(_models_in, store), renews=_may_read(label, is_idle)
            )
            models += [{**each, "store": label} for each in remote.value or ()]
            if remote.error:
                notices.append(f"The models in {label} cannot be read: {remote.error}")
            if not remote.has_answered:
                waiting.append(label)
        for model in models:
            run, renews = str(model["about"].get("run") or ""), _may_read(self._label, is_idle)
            model["run_ref"] = self._ref_as_of(run, model["time"], renews=renews)
            model["about"] = _converted(model["about"], _exact_in_javascript)
        return {"store": self._label, "models": models, "notices": notices, "waiting": waiting}

    def _ask(self, key: tuple[object, ...], work: Callable[[], Json]) -> Json:
        answer: Json = self._tasks.ask(key, work, TIMEOUT_SECONDS)
        return answer

    def _last_seen(self, name: str, *, renews: bool = True) -> RunStatus | None:
        if self._local:
            return self._local.status(name)
        remote = self._remote_runs.look(self._list_remote_runs, renews=renews)
        statuses, _ = remote.value or ([], [])
        return next((status for status in statuses if status.name == name), None)

    def _identity(self, name: str) -> object:
        if self._local:
            return self._local.identity(name)
        status = self._last_seen(name)
        return (name, status and status.created)


def _models_in(store: Callable[[], Store]) -> list[Json]:
    return models_json(store())


def _may_read(store: str, is_idle: bool) -> bool:
    """Reading a claim takes a helper pod, which a page that nobody uses must not keep alive."""
    return not (is_idle and store.startswith(CLAIM_SCHEME))


def _row(status: RunStatus) -> Json:
    reasons = [*(each.reason for each in status.problems), status.cause and status.cause.message]
    return {
        **{key: getattr(status, key) for key in (*_IN_A_ROW, "cluster", "goodput", "wall_seconds")},
        **_described(status, stamp_of(status)),
        "why": without_escapes(reasons[0] or "")[:200],
    }


def _described(status: RunStatus, stamp: str) -> Json:
    return {
        "ref": f"{status.name}@{stamp}",
        "size": describe_size(status),
        "state_text": describe_state(status),
    }


def _converted(value: Any, convert: Callable[[object], object]) -> Any:
    if isinstance(value, dict):
        return {key: _converted(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_converted(item, convert) for item in value]
    return convert(value)


def _exact_in_javascript(value: object) -> object:
    """A browser would round a long integer, such as a seed."""
    return str(value) if isinstance(value, int) and abs(value) > _LARGEST_IN_JAVASCRIPT else value


def _plain(value: object) -> object:
    return without_escapes(value) if isinstance(value, str) else value


def _span(query: Mapping[str, str]) -> Span:
    try:
        return Span(**{end: float(query[end]) for end in ("first", "last") if end in query})
    except ValueError:
        raise InvalidValue("first and last are steps, as in ?first=100&last=200.") from None
