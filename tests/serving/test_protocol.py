import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from paceline.serving import protocol
from paceline.serving.signature import DTYPES, BadInput, Signature, TensorSpec

SIGNATURE = Signature(
    "handler", [TensorSpec("x", "FP32", [-1, 2]), TensorSpec("n", "INT8", [-1])], batches=True
)
X = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2.5]}
N = {"name": "n", "datatype": "INT8", "shape": [1], "data": [3]}
TENSORS = st.sampled_from(list(DTYPES.values())).flatmap(
    lambda dtype: arrays(
        dtype, array_shapes(min_dims=0), elements=st.text() if dtype == "O" else None
    )
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*X, "b64", "binary_data_size"]), inner)
    ),
    max_leaves=6,
)


def parsed(*inputs):
    request = protocol.parse_v2(json.dumps({"inputs": inputs}).encode(), None)
    SIGNATURE.check(request.inputs)
    return request.inputs


@given(TENSORS, st.booleans())
def test_a_tensor_comes_back_as_it_was_written(array, is_binary):
    text, binary = protocol.format_v2(
        protocol.Request({}, is_binary=is_binary), {"t": array}, "m", 1
    )
    text = text.replace(b'"outputs"', b'"inputs"', 1)
    found = protocol.parse_v2(text + binary, b"%d" % len(text)).inputs["t"]
    assert found.dtype == array.dtype
    np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X], "'n' is missing"),
        ([X, N, N], "'n' comes twice"),
        ([X, {**N, "name": "m"}], "no input 'm'"),
        ([{**X, "datatype": "FP64"}, N], r"'x' is FP64 \[1, 2\]. Send FP32 \[-1, 2\]"),
        ([{**X, "shape": [2, 1]}, N], r"'x' is FP32 \[2, 1\]"),
        ([{**X, "shape": [1, 3]}, N], "'x' has 2 values"),
        ([{**X, "data": [[1], [2]]}, N], r"'x' has data of \[2, 1\]"),
        ([{**X, "data": [[1], [2, 3]]}, N], "rows of 'x' differ"),
        ([{**X, "data": ["1", "2"]}, N], "'x' holds values that are not FP32"),
        ([{**X, "data": [1, None]}, N], "'x' holds values that are not FP32"),
        ([{**X, "data": [1, 1e99]}, N], "'x' holds a number outside the range of FP32"),
        ([X, {**N, "data": [1.5]}], "'n' holds values that are not INT8"),
        ([X, {**N, "data": [300]}], "'n' holds a number outside the range of INT8"),
        ([X, {**N, "shape": [2], "data": [1, 2]}], "'x' has 1, 'n' has 2"),
        ([X, {**N, "shape": [-1]}], "'n' needs a 'shape'"),
        ([X, {**N, "parameters": {"binary_data_size": 1}}], "lacks the binary_data_size bytes"),
    ],
)
def test_a_wrong_tensor_is_named(inputs, message):
    with pytest.raises(BadInput, match=message):
        parsed(*inputs)


@given(st.sampled_from([*X, "parameters"]), JUNK)
def test_no_request_raises_anything_but_bad_input(key, junk):
    for parse in (
        lambda: parsed({**X, key: junk}, N),
        lambda: protocol.parse_v1(json.dumps({"instances": junk}).encode(), Signature("handler")),
    ):
        try:
            assert parse()
        except BadInput as error:
            assert str(error).endswith(".")


def test_v1_takes_rows_or_objects_and_gives_them_back():
    body = b'\xef\xbb\xbf{"instances": [{"x": [1, 2], "n": 3, "t": {"b64": "/w=="}}]}'
    inputs = protocol.parse_v1(body, SIGNATURE).inputs
    assert [array.dtype for array in inputs.values()] == [np.float32, np.int8, object]
    assert inputs.pop("t").tolist() == [b"\xff"]
    assert json.loads(protocol.format_v1(inputs)) == {"predictions": [{"x": [1, 2], "n": 3}]}
    assert json.loads(protocol.format_v1({"x": inputs["x"]})) == {"predictions": [[1, 2]]}
