"""kserve_client.py URL IMAGES.npy LABELS.npy [TOKEN]: accuracies through KServe's own client.

It runs in KServe's environment.
"""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig


async def main(url, images, labels, token=None):
    root, _, name = url.partition("/v2/models/")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    images, labels, found = np.load(images), np.load(labels), {}
    for form in ("json", "binary", "v1"):
        client = InferenceRESTClient(
            RESTConfig(protocol="v1" if form == "v1" else "v2", timeout=99)
        )
        assert await client.is_server_live(root, headers=headers)
        assert await client.is_model_ready(root, name, headers=headers)
        answers = []
        for rows in np.array_split(images, -(-len(images) // 500)):
            if form == "v1":
                reply = await client.infer(root, {"instances": rows.tolist()}, name, dict(headers))
                answers += reply["predictions"]
                continue
            given = InferInput("input", list(rows.shape), "FP32")
            given.set_data_from_numpy(rows, binary_data=form == "binary")
            request = InferRequest(
                name, [given], parameters={"binary_data_output": form == "binary"}
            )
            reply = await client.infer(root, request, name, dict(headers))
            answers += reply.outputs[0].as_numpy().tolist()
        found[form] = float((np.argmax(answers, 1) == labels).mean())
        await client.close()
    print(json.dumps(found))


asyncio.run(main(*sys.argv[1:]))
