"""with_litserve.py MODEL.pt2 PORT BATCH SECONDS FAST_QUEUE WORKERS"""

import sys

import litserve
import numpy as np
import torch


class Api(litserve.LitAPI):
    def setup(self, device):
        self.model = torch.export.load(sys.argv[1]).module()

    def decode_request(self, request):
        (tensor,) = request["inputs"]
        return torch.from_numpy(np.array(tensor["data"], np.float32).reshape(tensor["shape"]))

    def batch(self, inputs):
        return torch.cat(inputs)

    @torch.inference_mode()
    def predict(self, images):
        return self.model(images)

    def unbatch(self, scores):
        return scores.split(1)

    def encode_response(self, scores):
        return {"outputs": [{"shape": list(scores.shape), "data": scores.flatten().tolist()}]}


if __name__ == "__main__":
    port, batch, seconds, fast_queue, workers = sys.argv[2:]
    server = litserve.LitServer(
        Api(max_batch_size=int(batch), batch_timeout=float(seconds)),
        accelerator="cpu",
        workers_per_device=int(workers),
        fast_queue=fast_queue == "1",
    )
    server.run("127.0.0.1", port, log_level="error", generate_client_file=False)
