"""Judge the traces of `verify`: where to kill, what differs first, and the likely fix. No I/O."""

import dataclasses
import enum
import fnmatch
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from paceline.common.console import counted, listed
from paceline.store.metrics import VALIDATION, Report
from paceline.store.traces import Kind, TracedStep, Values

_ORDER = {kind: index for index, kind in enumerate(Kind)}
_MAY_BE_A_CACHE = (Kind.DATA, Kind.ITERATOR)
_TIMING = re.compile(r"time|second|duration|elapsed|latency|throughput|speed|per_sec|memory|_m?s$")
_STEPS_AROUND_KILLS = 3
_CLOCK_VALUES = 10**9
"""A number above this is likely to be a time or a drawn seed."""

_HOW_TO_KEEP = {
    "loop": "hold it in a variable of the loop's function, or list it in loop.epochs(keep=[...])",
    "trial": "make it an attribute of the trial, or save it in a callback's state_dict",
    "framework": "make it an attribute of the model or of a callback, which are saved",
}
_SEED_IT = (
    "Look for a generator without a seed, such as default_rng() or random.Random(), and for "
    "os.urandom, uuid or the clock."
)
HASH_ORDER = (
    "The runs agree when they have the same PYTHONHASHSEED, so training depends on the order of a "
    "set, or on hash() of a string. Use sorted(...), or a checksum such as zlib.crc32."
)


class Outcome(str, enum.Enum):
    IDENTICAL = "identical"
    NOT_REPEATABLE = "not repeatable"
    DOES_NOT_RESUME = "does not resume"
    LOSES_STATE = "loses state"
    CANNOT_RESUME = "cannot be resumed"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Difference:
    kind: Kind
    name: str
    step: int
    rank: int | None = None
    """None where there is only one."""
    expected: str | None = None
    found: str | None = None

    @property
    def subject(self) -> str:
        own = {
            Kind.BATCH: "the batch",
            Kind.LENGTH: "the length of training",
            Kind.LEARNING_RATE: f"the learning rate of {self.name}",
            Kind.OPTIMIZER: f"the state of {self.name}",
            Kind.GRADIENT: f"the gradient of `{self.name}`",
            Kind.GLOBAL_GENERATOR: f"the global generator of `{self.name}`",
        }
        return own.get(self.kind, f"the {self.kind.value} `{self.name}`")

    @property
    def details(self) -> str:
        on_rank = "" if self.rank is None else f" on rank {self.rank}"
        values = [each or "none" for each in (self.found, self.expected)]
        is_shown = values[0] != values[1] and not any(each.startswith("#") for each in values)
        return on_rank + f" ({values[0]}, not {values[1]})" * is_shown


@dataclass(frozen=True)
class Verdict:
    """What `verify` has found. It is true only if the outcome is "identical"."""

    outcome: Outcome
    summary: str
    difference: Difference | None = None
    """The first thing that differs."""
    suspects: list[Difference] = field(default_factory=list)
    """The script's variables that differed before it did."""
    fix: str | None = None
    steps: int = 0
    ranks: int = 0
    crossed_epoch: bool = False
    resumed_at: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.outcome is Outcome.IDENTICAL

    def __str__(self) -> str:
        lines = [f"{self.outcome}: {self.summary}"]
        if self.suspects:
            label = "Differs" if self.outcome is Outcome.NOT_REPEATABLE else "Not restored"
            lines.append(f"{label}: {listed([e.subject + e.details for e in self.suspects])}.")
        lines += [f"Fix: {self.fix}"] if self.fix else []
        if self.steps:
            epochs = "across an epoch's end" if self.crossed_epoch else "within one epoch"
            *others, last = [*map(str, self.resumed_at)] or [""]
            at = f"steps {', '.join(others)} and {last}" if others else f"step {last}"
            resumes = f", killed and resumed from {at}" * bool(last)
            size = f"{counted(self.steps, 'step')} on {counted(self.ranks, 'rank')}"
            lines.append(f"Covered: {size}, {epochs}{resumes}.")
        return "\n  ".join([*lines, *self.notes])


@dataclass(frozen=True)
class Trace:
    """What one run has left."""

    steps: list[TracedStep]
    reports: list[Report] = field(default_factory=list)
    failure: str | None = None
    """Why it has ended, if neither `verify` nor the script meant it to."""
    notices: list[str] = field(default_factory=list)

    @functools.cached_property
    def chief(self) -> list[TracedStep]:
        return [each for each in self.steps if each.rank == 0]

    @functools.cached_property
    def by_place(self) -> dict[tuple[tuple[int, int, int], int], TracedStep]:
        return {(each.key, each.rank): each for each in self.steps}

    @functools.cached_property
    def metrics(self) -> dict[tuple[int, int, str, str], str]:
        """By training, step, group and name."""
        found: dict[tuple[int, int, str, str], list[str]] = {}
        for report in self.reports:
            for name, value in report.metrics.items():
                values = report.per_step.get(name) or [value]
                for step, each in enumerate(values, start=report.step - len(values) + 1):
                    found.setdefault((report.fit, step, report.group, name), []).append(str(each))
        return {key: ", ".join(values) for key, values in found.items()}

    @property
    def is_cut_short(self) -> bool:
        return any(each.is_last for each in self.steps)


def choose_kills(reference: Trace) -> list[TracedStep]:
    """Return the steps to resume from: an early one, the first epoch's last, and a late one."""
    steps = reference.chief
    pairs = enumerate(itertools.pairwise(steps), start=1)
    possible = {
        count: (last, following)
        for count, (last, following) in pairs
        if following.follows_save_point and following.fit == last.fit and not last.repeat
    }
    ends = [count for count, (last, following) in possible.items() if last.epoch != following.epoch]
    inside = [count for count in possible if count not in ends] or ends
    early = min(_STEPS_AROUND_KILLS, len(steps) // 2)
    aims = (early, max(len(steps) - _STEPS_AROUND_KILLS, early)) if inside else ()
    chosen = {*ends[:1], *(min(inside, key=lambda count: abs(count - aim)) for aim in aims)}
    return [possible[count][0] for count in sorted(chosen)]


class Comparison:
    """Compares runs with the `first`. A variable in which the `second` differs is noise."""

    def __init__(self, first: Trace, second: Trace, ignored: Collection[str] = ()) -> None:
        self._first, self._second, self._ignored = first, second, ignored
        self._order = {each.key: index for index, each in enumerate(first.chief)}
        self._noise = {
            each.name
            for moment in ("before", "after")
            for each in self._variables(second.steps, moment)
        }
        self._noisy_metrics = {each.name for each in self._metrics(second)}
        seen: dict[tuple[int, str], str] = {}
        self._changing = {
            name
            for step in first.steps
            for values in (*step.before.values(), *step.after.values())
            for name, value in values.items()
            if seen.setdefault((step.rank, name), value) != value
        }

    def of_repeat(self) -> Verdict | None:
        """Return the verdict if the two undisturbed runs differ."""
        second = self._second
        validations = (
            each
            for each in self._metrics(second, VALIDATION)
            if not _TIMING.search(each.name.lower())
        )
        difference = self._in_training(second.steps) or self._in_length(second)
        difference = difference or next(validations, None)
        return self._not_repeatable(difference, second.steps) if difference else None

    def of_resume(self, killed: Trace, kills: Sequence[TracedStep]) -> Verdict:
        """`kills` are the steps that the `killed` run was to resume from."""
        saved_at = self._order[kills[0].key]
        early = [
            each
            for each in killed.steps
            if each.attempt == 1 and self._order.get(each.key, saved_at + 1) <= saved_at
        ]
        if difference := self._in_training(early):
            return self._not_repeatable(difference, early)
        if (verdict := self._resume_differs(killed, kills)) is None:
            verdict = self._of_variables(killed, kills)
        done = kills[: max((each.attempt for each in killed.steps), default=1) - 1 or 1]
        notes = [*verdict.notes, *(f"The run said: {text}" for text in killed.notices)]
        return self._covering(verdict, resumed_at=[each.step for each in done], notes=notes)

    def _resume_differs(self, killed: Trace, kills: Sequence[TracedStep]) -> Verdict | None:
        starts = {each.attempt: each for each in reversed(killed.chief)}
        for attempt, kill in enumerate(kills, start=2):
            wanted = self._first.chief[self._order[kill.key] + 1]
            if attempt in starts and starts[attempt].key != wanted.key:
                return Verdict(
                    Outcome.DOES_NOT_RESUME,
                    f"the restarted script trained step {starts[attempt].step} next, not step "
                    f"{wanted.step}, so it did not go on from its checkpoint.",
                    fix="Make the restarted script reach the same call with the same settings.",
                )
        difference = self._in_training(killed.steps)
        if difference is None and killed.failure:
            was_killed = any(each.is_killed for each in killed.steps)
            when = "the restarted script" if was_killed else "the run that saves early"
            return Verdict(
                Outcome.DOES_NOT_RESUME,
                f"{when} has failed: {killed.failure}",
                fix="A restart runs the script from its top, and skips the steps that are done. "
                "Look for what only those steps make, or what the first start has left behind.",
            )
        metrics = (each for each in self._metrics(killed) if each.name not in self._noisy_metrics)
        difference = difference or self._in_length(killed) or next(metrics, None)
        if difference is None and len(starts) <= len(kills):
            return Verdict(
                Outcome.NOT_REPEATABLE, "the third run did not save where the first two could."
            )
        if difference is None:
            return None
        suspects = self._not_restored(killed, difference)
        return Verdict(
            Outcome.DOES_NOT_RESUME,
            f"two undisturbed runs agree, but after a kill {_sentence(difference)}",
            difference,
            suspects,
            _fix_for_resume(difference, suspects, self._first.chief[0].api),
        )

    def _of_variables(self, killed: Trace, kills: Sequence[TracedStep]) -> Verdict:
        """Training agrees. A variable that is lost may still change it later, as a counter does."""
        lost = _each_once(
            each
            for each in self._variables(killed.steps, "after")
            if each.kind not in _MAY_BE_A_CACHE and self._is_state(each)
        )
        if not lost:
            same = "a run that was killed and resumed has the bits of an undisturbed one."
            return Verdict(Outcome.IDENTICAL, same, notes=self._caveats(kills))
        return Verdict(
            Outcome.LOSES_STATE,
            f"the weights agree so far, but after a kill {_sentence(lost[0])}",
            lost[0],
            lost[1:],
            f"{_fix_for_resume(lost[0], lost, self._first.chief[0].api)} If nothing that matters "
            f"depends on it, pass --ignore {_quoted(lost[0].name)}.",
        )

    def _is_state(self, variable: Difference) -> bool:
        """Return True if training changes it, and does so alike each time."""
        is_live = variable.name in self._changing or variable.kind is Kind.GLOBAL_GENERATOR
        return is_live and variable.name not in self._noise

    def _not_restored(self, killed: Trace, difference: Difference) -> list[Difference]:
        """Return what differs as a restart begins. Later ones may only follow from these."""
        starts = {(each.attempt, each.rank): each for each in reversed(killed.steps)}
        resumed = [each for each in starts.values() if each.attempt > 1]
        resumed = [each for each in resumed if each.step <= difference.step + 1]
        lasting = {each.name for each in self._variables(resumed, "after")}
        found = [each for each in self._variables(resumed, "before") if each.name in lasting]
        if difference.kind is Kind.BATCH:  # its fetch may have overwritten what was lost
            found += self._held(resumed, Kind.DATA)
        else:  # a cache in a dataset is not to blame then
            found = [each for each in found if each.kind is not Kind.DATA]
        suspects = filter(self._is_state, found)
        steady = (e for e in found if e.expected and e.name not in self._noise)
        iterators = self._held(resumed, Kind.ITERATOR)  # whose place most of them hide
        return _each_once(suspects) or _each_once(iterators) or _each_once(steady)

    def _held(self, steps: Sequence[TracedStep], kind: Kind) -> list[Difference]:
        named = ((name, each) for each in steps for name in each.before.get(kind.value, ()))
        return [Difference(kind, name, e.step) for name, e in named if not self._is_ignored(name)]

    def _not_repeatable(self, difference: Difference, steps: Sequence[TracedStep]) -> Verdict:
        until = [each for each in steps if each.step <= difference.step]
        found = list(self._variables(until, "before"))
        generators = [e for e in found if e.kind in (Kind.GLOBAL_GENERATOR, Kind.GENERATOR)]
        suspects = _each_once(generators or (each for each in found if not _is_a_time(each)))
        fix = _SEED_IT
        if suspects and suspects[0].kind is Kind.GENERATOR:
            fix = f"Give `{suspects[0].name}` a fixed seed, and have it saved."
        elif suspects and suspects[0].kind is Kind.GLOBAL_GENERATOR:
            fix = f"Seed `{suspects[0].name}` with a fixed number, not from the clock or the OS."
        elif difference.kind is Kind.LEARNING_RATE:
            fix = "Compute the learning rate from the step, not from the clock."
        elif difference.kind is Kind.BATCH:
            fix += " In a dataset, draw from torch, numpy.random or random, which are seeded."
        elif difference.kind in (Kind.GRADIENT, Kind.WEIGHT, Kind.OPTIMIZER):
            fix += " On a GPU, pass --deterministic."
        summary = f"even without a kill, two runs differ: {_sentence(difference)}"
        return self._covering(Verdict(Outcome.NOT_REPEATABLE, summary, difference, suspects, fix))

    def _covering(self, verdict: Verdict, **more: list[int] | list[str]) -> Verdict:
        steps = self._first.chief
        return dataclasses.replace(
            verdict,
            steps=len(steps),
            ranks=steps[0].ranks,
            crossed_epoch=any(
                a.fit == b.fit and a.epoch != b.epoch for a, b in itertools.pairwise(steps)
            ),
            **more,  # type: ignore[arg-type]
        )

    def _caveats(self, kills: Sequence[TracedStep]) -> list[str]:
        notes, steps = [], self._first.chief
        if len({(each.fit, each.epoch) for each in steps}) == len({each.fit for each in steps}):
            hint = " Raise --steps, or give the script less data." * self._first.is_cut_short
            notes.append(f"What happens between epochs is not checked.{hint}")
        weights = [each.training.get(Kind.WEIGHT.value) for each in (kills[0], steps[-1])]
        if weights[0] == weights[1]:
            notes.append("No weight changed after the first kill. Raise --steps.")
        if noise := sorted(self._noise | self._noisy_metrics):
            names = listed([f"`{name}`" for name in noise])
            notes.append(f"Not compared, since undisturbed runs differ in them too: {names}.")
        return notes

    def _in_training(self, steps: Iterable[TracedStep]) -> Difference | None:
        return next(self._differences(steps, "training"), None)

    def _in_length(self, other: Trace) -> Difference | None:
        ours, theirs = self._first.by_place.keys(), other.by_place.keys()
        if not (odd := ours ^ theirs):
            return None
        counts = (counted(len({key for key, _ in each}), "step") for each in (ours, theirs))
        return Difference(Kind.LENGTH, "", min(odd)[0][1], None, *counts)

    def _variables(self, steps: Iterable[TracedStep], moment: str) -> Iterator[Difference]:
        """A variable that only one run has is left out: a read of it would raise."""
        found = self._differences(steps, moment)
        return (e for e in found if e.expected and e.found and not self._is_ignored(e.name))

    def _differences(self, steps: Iterable[TracedStep], part: str) -> Iterator[Difference]:
        """Yield them by step, and within a step from causes to effects, over all ranks."""

        def time_of(step: TracedStep) -> tuple[int, int]:
            return step.attempt, self._order[step.key]

        known = self._first.by_place
        shared = sorted((each for each in steps if (each.key, each.rank) in known), key=time_of)
        for _, of_ranks in itertools.groupby(shared, time_of):
            found = [
                difference
                for each in of_ranks
                for difference in _between(getattr(known[each.key, each.rank], part), each, part)
            ]
            yield from sorted(found, key=lambda each: (_ORDER[each.kind], each.rank or 0))

    def _metrics(self, other: Trace, group: str | None = None) -> Iterator[Difference]:
        ours, theirs = self._first.metrics, other.metrics
        for key in sorted(ours.keys() | theirs.keys()):
            _, step, own_group, name = key
            is_wanted = group in (None, own_group) and not self._is_ignored(name)
            if is_wanted and ours.get(key) != theirs.get(key):
                yield Difference(Kind.METRIC, name, step, None, ours.get(key), theirs.get(key))

    def _is_ignored(self, name: str) -> bool:
        return any(
            name == each
            or name.startswith((f"{each}.", f"{each}["))
            or fnmatch.fnmatchcase(name, each)
            for each in self._ignored
        )


def _between(expected: Values, step: TracedStep, part: str) -> Iterator[Difference]:
    found: Values = getattr(step, part)
    rank = step.rank if step.ranks > 1 else None
    for kind in Kind:
        ours, theirs = expected.get(kind.value, {}), found.get(kind.value, {})
        if ours != theirs and (theirs or kind is not Kind.INITIAL_WEIGHT):
            for name in ours | theirs:
                if ours.get(name) != theirs.get(name):
                    yield Difference(kind, name, step.step, rank, ours.get(name), theirs.get(name))


def _each_once(variables: Iterable[Difference]) -> list[Difference]:
    first: dict[str, Difference] = {}
    for each in variables:
        first.setdefault(each.name, each)
    return list(first.values())


def _is_a_time(variable: Difference) -> bool:
    is_float = variable.kind is Kind.NUMBER and "." in (variable.found or "")
    return is_float and float(variable.found or 0) > _CLOCK_VALUES


def _sentence(difference: Difference) -> str:
    return f"{difference.subject} differs at step {difference.step}{difference.details}."


def _quoted(name: str) -> str:
    return f'"{name}"' if "[" in name else name


def _fix_for_resume(difference: Difference, suspects: Sequence[Difference], api: str) -> str:
    keep, first = _HOW_TO_KEEP[api], suspects[0] if suspects else difference
    if first.kind is Kind.ITERATOR:
        one = (
            "Give all loaders as one: loop.batches(zip(a, b))."
            if api == "loop"
            else ("Return all the data from the one training loader.")
        )
        return f"An iterator beside the training loader starts again after a restart. {one}"
    if first.kind is Kind.DATA or (difference.kind is Kind.BATCH and not suspects):
        return (
            "The dataset, sampler or collate function has state that a restart loses. Make a row "
            "depend only on its index and on torch, numpy.random or random."
        )
    if first.kind is Kind.GLOBAL_GENERATOR:
        return f"Something draws from `{first.name}` only in a process's first steps. Move it up."
    if not suspects:
        return (
            f"Some state is not saved, such as a counter or a second loader. Find it, and {keep}."
        )
    counter = " For a count of steps, use loop.step or loop.batch_index."
    hint = counter * (first.kind is Kind.NUMBER and api == "loop" and str(first.found).isdigit())
    return f"Have `{first.name}` saved: {keep}.{hint}"
