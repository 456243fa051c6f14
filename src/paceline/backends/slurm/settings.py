"""The options of `--on slurm`, and the batch script that they make."""

import math
import re
import shlex
import sys
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from paceline.backends.settings import BackendSettings, as_list
from paceline.common.records import dump_json
from paceline.common.redaction import split_off_secrets
from paceline.errors import InvalidValue
from paceline.job.options import Flag
from paceline.job.spec import Job
from paceline.kubeflow.quantity import parse_quantity
from paceline.store.runs import RunFolder

OUTPUT_FILE = "slurm.log"

_TIME = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,7}(?::[0-9]{1,2}){0,2})")
_OURS = re.compile(
    r"-[NnoaMW]|--(nodes|ntasks(-per-node)?|output|array|wrap|wait|export|clusters?|no-requeue)(=|$)"
    r"|--(test-only|help|usage|version)$"
)
_CPUS_FOR_A_GPU = 4


def seconds_in(text: str) -> float | None:
    """Parse one of Slurm's times: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. None for any other."""
    if not (match := _TIME.fullmatch(text)):
        return None
    parts = [*map(int, match[2].split(":"))]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400.0 + sum(a * b for a, b in zip(parts, units, strict=False))


def _time(value: object) -> str:
    if not seconds_in(str(value)):
        raise ValueError(f"is '{value}'. Give minutes, or a time such as 4:00:00 or 2-12.")
    return str(value)


def _memory(value: object) -> str:
    if _mebibytes(str(value)) < 1:
        raise ValueError(f"is '{value}'. Give a size such as 64G.")
    return str(value)


def _mebibytes(size: str) -> int:
    """Slurm's G is what Kubernetes calls Gi."""
    return int(parse_quantity(re.sub(r"([KMGT])B?$", r"\1i", size)) or 0) // 2**20


def _cpus(value: object) -> str:
    if (parse_quantity(value) or 0) <= 0:
        raise ValueError(f"is '{value}'. Give a number such as 8.")
    return str(value)


def _line(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("is empty, or has a line break or a control character. Give one line.")
    return text


def _flag(text: str) -> str:
    if not _line(text).startswith("-"):
        raise ValueError(f"is '{text}'. Give a flag of sbatch, as in --sbatch=--constraint=a100.")
    if _OURS.match(_words(text)[0]):
        raise ValueError(f"is '{text}', which paceline must set itself. Leave it out.")
    return text


def _words(flag: str) -> list[str]:
    """Split `--flag VALUE` or `-f VALUE`. All that follows an = or a space is the value."""
    return re.split(r"\s+", flag, maxsplit=1) if re.match(r"[-\w]+\s", flag) else [flag]


def _setup(text: str) -> str:
    if split_off_secrets([text])[1]:
        raise ValueError(
            "holds a secret, which would be stored. Set it in your shell, and use --secret."
        )
    return text.replace("\r\n", "\n")


_Line = Annotated[str, AfterValidator(_line)]
_Many = BeforeValidator(as_list)


class Settings(BackendSettings):
    partition: Annotated[_Line | None, Flag(str, "--partition", "NAME", "Slurm's.")] = None
    account: Annotated[_Line | None, Flag(str, "--account", "NAME", "Slurm's.")] = None
    qos: Annotated[_Line | None, Flag(str, "--qos", "NAME", "Slurm's.")] = None
    time: Annotated[
        Annotated[str, BeforeValidator(_time)] | None,
        Flag(str, "--time", "H:M:S", "Slurm's time limit, before which it saves and requeues."),
    ] = None
    save_seconds: Annotated[
        int | None,
        Field(ge=1, le=86400),
        Flag(int, "--save-seconds", "N", "How long before that. [default: a fifth, at most 300]"),
    ] = None
    gpus: Annotated[
        int | None, Field(ge=0, le=1024), Flag(int, "--gpus", "N", "For each node.")
    ] = None
    gpu_type: Annotated[_Line | None, Flag(str, "--gpu-type", "NAME", "Slurm's, as a100.")] = None
    cpu: Annotated[
        Annotated[str, BeforeValidator(_cpus)] | None, Flag(str, "--cpu", "N", "For each node.")
    ] = None
    memory: Annotated[
        Annotated[str, BeforeValidator(_memory)] | None,
        Flag(str, "--memory", "SIZE", "For each node, such as 64G."),
    ] = None
    setup: Annotated[
        list[Annotated[str, AfterValidator(_setup)]],
        _Many,
        Flag(list, "--setup", "LINE", "For the batch script, such as `module load cuda`."),
    ] = []
    sbatch: Annotated[
        list[Annotated[str, AfterValidator(_flag)]],
        _Many,
        Flag(list, "--sbatch", "FLAG", "Any other, as in --sbatch=--constraint=a100."),
    ] = []

    @property
    def cpus(self) -> int:
        return math.ceil(parse_quantity(self.cpu) or 0)


def batch_script(job: Job, settings: Settings, run: RunFolder, *, is_rendered: bool) -> str:
    """A rendered one carries its job, and makes the run when it starts."""
    plan, gpus = job.plan, settings.gpus
    if not run.folder.path.isprintable() or "\\" in run.folder.path:
        raise InvalidValue(f"Slurm cannot write to {run.folder.path!r}. Choose another --store.")
    if settings.time and (settings.save_seconds or 0) >= (seconds_in(settings.time) or 0):
        raise InvalidValue("--save-seconds leaves nothing of --time. Give fewer.")
    flags = {
        "job-name": job.name,
        "nodes": "-".join(map(str, sorted({plan.min_nodes, plan.pod_count}))),
        "cpus-per-task": settings.cpus or max(plan.nproc, _CPUS_FOR_A_GPU * (gpus or 0)),
        "gres": gpus and ":".join(filter(None, ("gpu", settings.gpu_type, str(gpus)))),
        "mem": settings.memory and f"{_mebibytes(settings.memory)}M",
        **{name: getattr(settings, name) for name in ("partition", "account", "qos", "time")},
        "output": not is_rendered and f"{run.folder.path.replace('%', '%%')}/{OUTPUT_FILE}",
        "open-mode": "append",
        "export": "ALL",
    }
    directives = [[f"--{name}={value}"] for name, value in flags.items() if value]
    directives += [["--requeue"], *map(_words, settings.sbatch)]
    command = [sys.executable, "-m", f"{__package__}.batch", run.folder.path]
    carried = [dump_json({"job": job.to_json(), "settings": settings.given()})] * is_rendered
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {' '.join(map(_quoted, words))}" for words in directives),
            "set -e",
            *_setup_lines(job.name, settings.setup),
            "cd /",  # where no file of the user's shadows a module
            f"exec {shlex.join(command)} <<'JOB'",
            *carried,
            "JOB\n",
        ]
    )


def _setup_lines(name: str, lines: list[str]) -> list[str]:
    """They print into an unlinked file, which reaches the log once its secrets are masked."""
    report = shlex.join([sys.executable, "-m", f"{__package__}.setup_report", name])
    return [
        "_held=$(mktemp)",
        'exec {_out}>&1 {_err}>&2 {_said}<"$_held" >>"$_held" 2>&1',
        'rm "$_held"',
        "_report() {",
        "  { local status=$?; set +x; } 2>/dev/null",
        "  trap - EXIT",
        "  exec >&$_out 2>&$_err",
        f"  (cd / && {report} $status $1 <&$_said)",
        "}",
        *(
            # A line may replace the trap, and -e lets `false && x` pass.
            f"trap '{{ _report {number}; }} 2>/dev/null' EXIT\n{line}\n[ $? = 0 ]"
            for number, line in enumerate(lines, start=1)
        ),
        "_report 0",
    ] * bool(lines)


def _quoted(word: str) -> str:
    """sbatch reads its directives by rules of its own, and expands nothing."""
    is_plain = re.fullmatch(r"[-\w=:/.,%+@]+", word, re.ASCII)
    return word if is_plain else '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'
