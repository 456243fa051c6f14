"""What travels through the API into a stock image: paceline's pod side, and the code if small."""

import base64
import functools
import gzip
import importlib.util
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from paceline.common import libraries
from paceline.common.records import Json
from paceline.job.plan import CALL_MODULE, PAYLOAD_FOLDER, WORK_FOLDER
from paceline.job.spec import Job

_PACKAGE = Path(__file__).parents[2]
_POD_SIDE = (
    *("__init__.py", "errors.py", "util.py", "data.py", "models.py", "common", "job", "store"),
    *("artifacts", "search", "calls", "launch", "training", "pytorch", "core", "compat"),
    *("integrations", "capture", "serving"),
)
_FOR_TRAINING = ("training", "pytorch", "core", "compat", "integrations", "search", "calls")
_FOR_SERVING = ("uvicorn", "h11", "click", "prometheus_client")
_CLIENT_ONLY = ("common/validation.py", "common/yaml_file.py", "store/project.py")
"""These need libraries that an image may lack, and no pod uses them."""
# All are pure Python. The readers of YAML, which Determined brings along for its scripts, are
# unpacked only where the image lacks them.
_COMPANIONS = ("cloudpickle", "yaml")
MAX_CONFIG_MAP_BYTES = 2**20 - 2**14
_SERVICES = ("s3", "sts", "sso", "sso-oidc", "signin")
"""Of botocore's hundreds, S3 and those that hand out its keys."""
_ENDPOINTS = (*_SERVICES, "portal.sso", "oidc")
_SIGNS_OF_TRANSFERS = re.compile(
    rb"s3://|hf://|(\bpaceline\.|from paceline import (\([^)]*|.*))\b(data|models)\b"
    rb"|import paceline as"
)


def payload(
    code: bytes | None, extra: dict[str, bytes] | None = None, for_determined: bool = False
) -> dict[str, bytes]:
    """Return the ConfigMap's files. Without `code.zip`, a pod takes the code from the store."""
    files = {
        "boot.py": (_PACKAGE / "launch/pod/boot.py").read_bytes(),
        "paceline.zip": _pod_side((*_COMPANIONS, *["ruamel.yaml"] * for_determined)),
        **(extra or {}),
    }
    fits = code is not None and len(code) + sum(map(len, files.values())) <= MAX_CONFIG_MAP_BYTES
    return {**files, "code.zip": code} if code is not None and fits else files


def zipped_modules(is_wanted: Callable[[str], bool], packages: Sequence[str] = ()) -> bytes:
    """Zip our modules whose paths are wanted, and whole other packages, reproducibly."""
    specs = map(importlib.util.find_spec, packages)
    folders = {Path(spec.origin).parent: spec.name for spec in specs if spec and spec.origin}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for folder, package in {_PACKAGE: "paceline", **folders}.items():
            for path in sorted(folder.rglob("*.py")):
                if folder != _PACKAGE or is_wanted(path.relative_to(folder).as_posix()):
                    name = f"{package.replace('.', '/')}/{path.relative_to(folder).as_posix()}"
                    _add(archive, name, path.read_bytes())
    return buffer.getvalue()


def _add(archive: zipfile.ZipFile, name: str, content: bytes) -> None:
    archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)


@functools.cache
def _pod_side(companions: tuple[str, ...]) -> bytes:
    return zipped_modules(
        lambda name: name.partition("/")[0] in _POD_SIDE and name not in _CLIENT_ONLY, companions
    )


@functools.cache
def server_payload() -> bytes:
    def is_wanted(name: str) -> bool:
        top = name.partition("/")[0]
        return top in _POD_SIDE and top not in _FOR_TRAINING and name not in _CLIENT_ONLY

    return zipped_modules(is_wanted, _FOR_SERVING)


def unpacking_command(module: str) -> list[str]:
    """Return the command of a pod that unpacks its payload, and calls that module's `main`."""
    program = (
        "import glob, sys, zipfile; "
        f"archives = glob.glob('{PAYLOAD_FOLDER}/*.zip'); "
        "[zipfile.ZipFile(each).extractall(sys.argv[1]) for each in archives]; "
        f"sys.path[0] = sys.argv[1]; from {module} import main; main()"
    )
    return ["python3", "-c", program, f"{WORK_FOLDER}/lib"]


def config_map(metadata: Json, files: dict[str, bytes]) -> Json:
    encoded = {key: base64.b64encode(data).decode() for key, data in files.items()}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "binaryData": encoded}


def needs_libraries(job: Job, code: bytes | None) -> bool:
    """Return False only if neither the job nor its code shows a use of a bucket or a download."""
    described = json.dumps(job.to_json(), default=str).encode()
    if code is None or CALL_MODULE.encode() in described:  # too large to be read here, or pickled
        return True
    with zipfile.ZipFile(io.BytesIO(code)) as archive:
        texts = [archive.read(name) for name in archive.namelist() if name.endswith(".py")]
    has_url = any("://" in mount.source for mount in job.plan.data)
    return has_url or any(map(_SIGNS_OF_TRANSFERS.search, (described, *texts)))


def libraries_name(config_map: str) -> str:
    return f"{config_map}.libraries"  # no name of a run or a notebook has a dot


def payload_volume(config_map: str, has_libraries: bool) -> Json:
    """Return the source of the volume that shows the files of one or both ConfigMaps."""
    if not has_libraries:
        return {"configMap": {"name": config_map}}
    names = (config_map, libraries_name(config_map))
    return {"projected": {"sources": [{"configMap": {"name": name}} for name in names]}}


@functools.cache
def libraries_payload() -> dict[str, bytes]:
    """Return the files of a second ConfigMap, with botocore, urllib3 and what they import."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        _add(archive, f"{libraries.PACKAGE}/__init__.py", b"")
        for name, content in _files_of_libraries():
            _add(archive, f"{libraries.PACKAGE}/{name}", content)
    return {"libraries.zip": buffer.getvalue()}


def _files_of_libraries() -> Iterator[tuple[str, bytes]]:
    for origin in filter(None, map(libraries.origin_of, libraries.LIBRARIES)):
        is_package = origin.name == "__init__.py"
        top = origin.parents[is_package]
        for path in sorted(origin.parent.rglob("*.py")) if is_package else [origin]:
            yield path.relative_to(top).as_posix(), path.read_bytes()
    botocore = Path(libraries.library("botocore").__file__).parent
    for path in botocore.glob("cacert.pem"):  # for an image that has no authorities of its own
        yield "botocore/cacert.pem", path.read_bytes()
    for pattern in ("*.json*", *(f"{service}/*/*.json*" for service in _SERVICES)):
        for path in sorted((botocore / "data").glob(pattern)):
            if not path.name.startswith("examples"):
                name = path.relative_to(botocore).as_posix().removesuffix(".gz")
                yield f"botocore/{name}", _trimmed_model(path)


def _trimmed_model(path: Path) -> bytes:
    def without_prose(part: dict[str, Any]) -> dict[str, Any]:
        return {**part, "documentation": ""} if isinstance(part.get("documentation"), str) else part

    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    model = json.loads(text, object_hook=without_prose)
    if path.name.startswith("endpoints."):
        for partition in model["partitions"]:
            named = partition["services"].items()
            partition["services"] = {k: v for k, v in named if k in _ENDPOINTS}
    return json.dumps(model, separators=(",", ":")).encode()
