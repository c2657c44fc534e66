"""A loopback server with the part of vLLM's API that TRL's asynchronous trainer uses with LoRA."""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import torch
import transformers

SERVER_INFO = {
    "lora_config": {"max_lora_rank": 8, "max_loras": 8},
    "parallel_config": {"data_parallel_size": 1},
}


class Sampler:
    """It delays one request by three weight syncs, and understates some log-probabilities."""

    def __init__(self, model_path):
        self._model_path, self._models = model_path, {}
        self._condition, self._request_numbers = threading.Condition(), itertools.count(1)

    def load_adapter(self, lora_name, lora_path, **_):
        with self._condition:
            model = transformers.AutoModelForCausalLM.from_pretrained(self._model_path)
            self._models[lora_name] = peft.PeftModel.from_pretrained(model, lora_path).eval()
            self._condition.notify_all()

    def complete_prompt(self, model, prompt, max_tokens, stop_token_ids, **_):
        ids, logps = [], []
        with self._condition, torch.no_grad():
            number = next(self._request_numbers)
            if number in (20, 28):
                adapter_count = len(self._models) + 3
                self._condition.wait_for(lambda: len(self._models) >= adapter_count, timeout=60)
            cache = transformers.DynamicCache()
            while len(ids) < max_tokens and not set(ids[-1:]) & set(stop_token_ids):
                new_ids = torch.tensor([ids[-1:] or prompt])
                logits = self._models[model](new_ids, cache=cache).logits[0, -1]
                ids.append(int(torch.multinomial(logits.softmax(-1), 1)))
                logps.append(float(logits.log_softmax(-1)[ids[-1]]))
        logps[0] -= 3 if number % 3 == 0 else 0
        return {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": logps}}]}


@contextlib.contextmanager
def serve_model(model_path):
    """Yield the URL of a server for `model_path`."""
    sampler = Sampler(model_path)
    routes = {
        "/v1/completions": sampler.complete_prompt,
        "/v1/load_lora_adapter": sampler.load_adapter,
        "/server_info": lambda: {"vllm_config": SERVER_INFO},
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            route = routes.get(self.path.partition("?")[0], lambda **_: None)
            body = json.dumps(route(**request) or {}).encode()
            with contextlib.suppress(ConnectionError):  # The trainer cancels its last requests.
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
