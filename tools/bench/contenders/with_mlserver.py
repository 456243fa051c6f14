"""with_mlserver.py MODEL.pt2 PORT BATCH SECONDS WORKERS"""

import asyncio
import sys

import torch
import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Model(MLModel):
    async def load(self):
        self.model = torch.export.load(self.settings.parameters.uri).module()
        return True

    async def predict(self, payload):
        with torch.inference_mode():
            scores = self.model(torch.from_numpy(NumpyCodec.decode_input(payload.inputs[0])))
        output = NumpyCodec.encode_output("output", scores.numpy())
        return InferenceResponse(model_name=self.name, outputs=[output])


async def main(path, port, batch, seconds, workers):
    settings = Settings(
        host="127.0.0.1",
        http_port=port,
        grpc_port=0,
        metrics_endpoint=None,
        debug=False,
        gzip_enabled=False,
        parallel_workers=workers,
    )
    model = ModelSettings(
        name="fashion",
        implementation="with_mlserver.Model",
        max_batch_size=batch,
        max_batch_time=seconds,
        parameters={"uri": path},
    )
    await MLServer(settings).start([model])


if __name__ == "__main__":
    uvloop.install()
    asyncio.run(main(*sys.argv[1:]))
