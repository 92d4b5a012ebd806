"""The benchmark's model on LitServe, whose workers import the class by name."""

import litserve

from benchmarks.serving_apps import model


class Api(litserve.LitAPI):
    def setup(self, device):
        pass

    def decode_request(self, request):
        return request["row"]

    def predict(self, rows):
        return model(rows)

    def encode_response(self, label):
        return {"label": label}


def run(port, wait):
    server = litserve.LitServer(Api(max_batch_size=64, batch_timeout=wait), accelerator="cpu")
    server.run(host="127.0.0.1", port=port, log_level="error", generate_client_file=False)
