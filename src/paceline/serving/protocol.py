"""Requests and responses of the Open Inference Protocol (v2), and of KServe's V1."""

import base64
import binascii
import contextlib
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.common.records import Json
from paceline.errors import did_you_mean
from paceline.serving.signature import DATATYPES, DTYPES, Arrays, BadInput, Signature, as_array

try:
    from orjson import loads as _quick_loads  # numbers in JSON are most of a request's cost
except ImportError:  # it is compiled, so it cannot travel to a stock image
    from json import loads as _quick_loads  # type: ignore[assignment]

_MOST_DIMENSIONS = 16
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class Request:
    inputs: Arrays
    id: str | None = None
    wanted: dict[str, bool] | None = None
    """The outputs to send, and whether each goes as binary. None for all."""
    is_binary: bool = False


def parse_v2(body: bytes, json_length: bytes | None) -> Request:
    """`json_length` is the header that says where binary tensors begin."""
    if json_length is not None and not (json_length[:12].isdigit() and len(json_length) < 12):
        raise BadInput("Inference-Header-Content-Length is no number. Give the JSON's size.")
    offset = len(body) if json_length is None else int(json_length)
    request, inputs = _parse_json(body[:offset]), {}
    for tensor in _objects(request, "inputs"):
        name, datatype, shape = _header_of(tensor)
        if name in inputs:
            raise BadInput(f"the input '{name}' comes twice. Send it once.")
        size = _parameters(tensor).get("binary_data_size")
        if size is None:
            if "data" not in tensor:
                raise BadInput(f"the input '{name}' has no data. Send 'data', or binary data.")
            array = as_array(name, tensor["data"], datatype)
        elif type(size) is not int or not 0 <= size <= len(body) - offset:
            raise BadInput(f"the body lacks the binary_data_size bytes of the input '{name}'.")
        else:
            array = _from_bytes(name, body[offset : (offset := offset + size)], datatype)
        if array.size != math.prod(shape) or (array.ndim > 1 and list(array.shape) != shape):
            found = f"{array.size} values" if array.ndim < 2 else f"data of {list(array.shape)}"
            raise BadInput(f"the input '{name}' has {found}, which does not fit its shape {shape}.")
        inputs[name] = array.reshape(shape)
    if offset != len(body):
        raise BadInput("the body's length is not that of its JSON and its binary tensors together.")
    if not isinstance(request.get("id") or "", str):
        raise BadInput("'id' is no string. Put it in quotes.")
    is_binary = bool(_parameters(request).get("binary_data_output"))
    outputs = _objects(request, "outputs") if request.get("outputs") else []
    if any(_parameters(each).get("classification") for each in outputs):
        raise BadInput("this server lacks Triton's classification. Ask for the plain output.")
    wanted = {
        str(o.get("name")): bool(_parameters(o).get("binary_data", is_binary)) for o in outputs
    }
    return Request(inputs, request.get("id"), wanted or None, is_binary)


def format_v2(request: Request, outputs: Arrays, name: str, version: int) -> tuple[bytes, bytes]:
    """Return the JSON, and the binary tensors that follow it."""
    tensors, blobs = [], []
    for key, is_binary in (request.wanted or dict.fromkeys(outputs, request.is_binary)).items():
        if (array := outputs.get(key)) is None:
            raise BadInput(
                f"the model has no output '{key}'.{did_you_mean(key, outputs)} It gives "
                f"{', '.join(outputs)}."
            )
        tensor: Json = {"name": key, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if is_binary:
            blobs.append(_to_bytes(array))
            tensor["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            tensor["data"] = _plain(array.ravel(), key)
        tensors.append(tensor)
    response = {"model_name": name, "model_version": str(version), "outputs": tensors}
    if request.id is not None:
        response["id"] = request.id
    return _encode(response).encode(), b"".join(blobs)


def parse_v1(body: bytes, signature: Signature) -> Request:
    """An instance is a row of the only input, or an object with a row of each."""
    instances = _parse_json(body, _from_base64 if b'"b64"' in body else None).get("instances")
    if not isinstance(instances, list) or not instances:
        raise BadInput("'instances' must list one row or more. Send {\"instances\": [row, ...]}.")
    if not isinstance(first := instances[0], dict):
        columns = {signature.inputs[0].name if signature.inputs else "input": instances}
    elif all(isinstance(each, dict) and each.keys() == first.keys() for each in instances):
        columns = {name: [each[name] for each in instances] for name in first}
    else:
        raise BadInput("the instances differ in their keys. Give each the same inputs.")
    return Request({k: as_array(k, rows, signature.datatype_of(k)) for k, rows in columns.items()})


def format_v1(outputs: Arrays) -> bytes:
    columns = {name: _plain(array, name) for name, array in outputs.items()}
    predictions: Any = columns
    if len(outputs) == 1:
        (only,) = columns.values()
        predictions = only if isinstance(only, list) else [only]
    elif len(rows := {array.shape[:1] for array in outputs.values()}) == 1 and rows != {()}:
        values = zip(*columns.values(), strict=True)
        predictions = [dict(zip(columns, row, strict=True)) for row in values]
    return _encode({"predictions": predictions}).encode()


def _parse_json(text: bytes, hook: Any = None) -> Json:
    with contextlib.suppress(ValueError, RecursionError):  # only Python's own takes NaN or a BOM
        if hook is None and isinstance(request := _quick_loads(text), dict):
            return request
    try:
        request = json.loads(text, object_hook=hook)
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise BadInput(f"the body is not JSON: {reason}.") from None
    if not isinstance(request, dict):
        raise BadInput("the body is no JSON object. Send one in braces.")
    return request


def _objects(request: Json, key: str) -> list[Json]:
    found = request.get(key)
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise BadInput(f"the request needs '{key}', a list of objects with a name.")
    return found


def _parameters(holder: Json) -> Json:
    found = holder.get("parameters") or {}
    if not isinstance(found, dict):
        raise BadInput("'parameters' is no object. Send one in braces.")
    return found


def _header_of(tensor: Json) -> tuple[str, str, list[int]]:
    name, datatype, shape = tensor.get("name"), tensor.get("datatype"), tensor.get("shape")
    if not isinstance(name, str) or not 0 < len(name) <= 256:
        raise BadInput("an input has no 'name'. Give each a name, a shape and a datatype.")
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise BadInput(f"the input '{name}' needs a 'datatype', one of {', '.join(DTYPES)}.")
    is_list = isinstance(shape, list) and len(shape) <= _MOST_DIMENSIONS
    if not is_list or not all(type(size) is int and 0 < size < 2**31 for size in shape or ()):
        raise BadInput(f"the input '{name}' needs a 'shape', a list of its sizes, each 1 or more.")
    return name, datatype, shape or []


def _from_bytes(name: str, data: bytes, datatype: str) -> np.ndarray:
    if datatype != "BYTES":
        if len(data) % DTYPES[datatype].itemsize:
            raise BadInput(f"the {len(data)} bytes of the input '{name}' are no {datatype} values.")
        array = np.frombuffer(data, np.uint8 if datatype == "BOOL" else DTYPES[datatype])
        return array.astype(DTYPES[datatype])  # a copy that a handler may write to
    items, end = [], 0
    while end < len(data):
        start = end + 4
        if (end := start + int.from_bytes(data[end:start], "little")) > len(data):
            raise BadInput(f"a string of the input '{name}' is cut off. Each starts with its size.")
        items.append(_as_text(data[start:end]))
    return np.array(items, object)


def _to_bytes(array: np.ndarray) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    items = (item.encode() if isinstance(item, str) else item for item in array.ravel())
    return b"".join(len(item).to_bytes(4, "little") + item for item in items)


def _as_text(data: bytes) -> str | bytes:
    """So that a text is the same to the model whether it came as JSON or as binary."""
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode()
    return data


def _from_base64(holder: Json) -> Any:
    if holder.keys() != {"b64"}:
        return holder
    try:
        return _as_text(base64.b64decode(holder["b64"], validate=True))
    except (binascii.Error, TypeError):
        raise ValueError("a 'b64' holds no Base64") from None


def _plain(array: np.ndarray, name: str) -> Any:
    if array.dtype == object:
        items = [_as_text(item) if isinstance(item, bytes) else item for item in array.ravel()]
        if any(isinstance(item, bytes) for item in items):
            raise BadInput(f"the output '{name}' is no text. Ask for it as binary data, over v2.")
        array = np.array(items, object).reshape(array.shape)
    return array.tolist()
