"""Make a Job of a manifest, and revise one for a resume."""

import contextlib
import dataclasses
import posixpath
import shlex
from pathlib import Path

from paceline.errors import InvalidValue, UsageError
from paceline.job.job import Composed, Job, Manifest, Mount, Source
from paceline.job.manifest.reading import read_manifest, with_options
from paceline.job.names import dns_safe
from paceline.job.options import Options
from paceline.job.yaml_file import Document, read_documents
from paceline.plan import Plan, Program

_TAKEN_IN = ("ConfigMap", "Secret", "PersistentVolumeClaim", "Namespace")


def compose_manifest(
    documents: list[Document], target: Path, context: Path | None, options: Options
) -> Composed:
    _refuse_launcher_options(options)
    read = read_manifest(documents, target)
    jobs, secrets = read.jobs_and_secrets(options)
    others = [o for o in read.objects if o not in read.jobs and o.kind not in _TAKEN_IN]
    manifest = Manifest(jobs, read.values("ConfigMap"), [f"{o.kind} {o.name}" for o in others])
    suspended = jobs[-1]["spec"].get("runPolicy", jobs[-1]["spec"]).get("suspend", False)
    workdir = str((context or Path()).absolute())
    plan = Plan(Program("manifest", str(target)), workdir, seed=0, suspended=suspended)
    source = Source(
        str(target.absolute()),
        str(context.resolve()) if context else None,
        withheld=[str(target.resolve())] if secrets else [],
    )
    job = Job(dns_safe(jobs[-1]["metadata"]["name"]), plan, source, manifest)
    notes = []
    if count := len(read.warnings):
        notes.append(
            f"for a cluster, `paceline check {target}` has {count} warning{'s' * (count > 1)}."
        )
    return Composed(_with_stand_ins(job, options), {}, notes, secrets, read.companions())


def revise_manifest(job: Job, options: Options) -> Composed:
    assert job.manifest is not None
    _refuse_launcher_options(options)
    jobs = [with_options(each, options) for each in job.manifest.jobs]
    job = dataclasses.replace(job, manifest=dataclasses.replace(job.manifest, jobs=jobs))
    composed, target = Composed(_with_stand_ins(job, options)), Path(job.source.target)
    with contextlib.suppress(UsageError):  # a Secret that is then missing is named later
        read = read_manifest(read_documents(target), target)  # for what was never stored
        secrets = read.jobs_and_secrets(Options())[1]
        return dataclasses.replace(composed, secret_objects=secrets, companions=read.companions())
    return composed


def _with_stand_ins(job: Job, options: Options) -> Job:
    assert job.manifest is not None
    mounts = {mount.pod: mount for mount in (*job.manifest.mounts, *map(_mount, options.mounts))}
    try:
        entrypoint = shlex.split(options.entrypoint or "") or job.manifest.entrypoint
    except ValueError:
        raise InvalidValue("--entrypoint has a quote that is never closed. Close it.") from None
    manifest = dataclasses.replace(
        job.manifest,
        mounts=list(mounts.values()),
        entrypoint=entrypoint,
        nproc=options.nproc or job.manifest.nproc,
    )
    last = job.stages()[-1].resource
    fewest, most = last.elastic_range or (last.pod_count, last.pod_count)
    plan = dataclasses.replace(job.plan, nodes=last.pod_count, min_nodes=fewest, max_nodes=most)
    return dataclasses.replace(job, plan=plan, manifest=manifest)


def _mount(text: str) -> Mount:
    host, _, pod = text.rpartition(":")
    pod = "/" + posixpath.normpath(pod).lstrip("/") if pod.startswith("/") else ""
    if not host or pod in ("", "/"):
        raise InvalidValue(f"--mount {text} must be HOST:POD, such as ./src:/workspace.")
    if not Path(host).expanduser().exists():
        raise InvalidValue(
            f"--mount {text}: there is no {host}. Give a file or folder that exists."
        )
    return Mount(str(Path(host).expanduser().resolve()), pod)


def _refuse_launcher_options(options: Options) -> None:
    flags = {
        "arguments after --": options.args or None,
        "--config": options.config or None,
        "--seed": options.seed,
        "--test": options.test or None,
        "--hang-timeout": options.hang_timeout,
        "--keep-checkpoints": options.keep_checkpoints,
        "--spawn": options.spawn or None,
    }
    if given := [flag for flag, value in flags.items() if value is not None]:
        raise InvalidValue(
            f"a manifest runs its own command, and takes no {given[0]}. Edit the file."
        )
