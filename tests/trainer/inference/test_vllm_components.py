"""The parts of vLLM support that need no engine. `make test-vllm` tests the rest."""

import importlib.util
import os
import socket
import sys
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import httpx
import pytest
import torch
from safetensors.torch import load_file

from rollscope import InputError
from rollscope_core import command_line
from tests.trainer.retrieval.corpora import serve_in_thread
from trainer.config import build_config
from trainer.config.rollout_settings import VllmSettings
from trainer.datafiles import DatasetRow
from trainer.inference.vllm import connection, local, serve_command, server, weights
from trainer.inference.vllm.connection import assign_gpus
from trainer.inference.vllm.context_length import compute_required_context
from trainer.inference.vllm.messages import (
    CompletionJob,
    EngineArgs,
    EngineDescription,
    WeightsVersion,
)
from trainer.inference.vllm.remote import RemoteBackend, load_on_servers
from trainer.inference.vllm.worker import WeightAccess
from trainer.models.checksums import combine_checksums, compute_layer_checksums
from trainer.run import main
from trainer.web.client import ServiceError
from trainer.web.tokens import derive_local_token


def test_checksums_ignore_layout_and_detect_value_changes():
    q, k = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = compute_layer_checksums([("layers.3.q.weight", q), ("layers.3.k.weight", k)])
    fused_weight = torch.cat([k, q, torch.zeros(2, 4), -torch.zeros(2, 4)]).T
    assert (
        combine_checksums(
            compute_layer_checksums([("h.3.qk", shard)]) for shard in fused_weight.chunk(2)
        )
        == expected
    )
    bits = q.view(torch.int16)
    bits[0, 0] += 1  # The smallest changes that there are, in opposite directions.
    bits[0, 1] -= 1
    assert compute_layer_checksums([("layers.3.q.weight", q), ("layers.3.k.weight", k)]) != expected


def test_servers_get_the_gpus_after_the_trainers():
    visible = ["4", "5", "6", "7", "GPU-a", "GPU-b"]
    assert assign_gpus(VllmSettings(servers=2, tensor_parallel=2), visible, 2) == [
        "6,7",
        "GPU-a,GPU-b",
    ]
    assert assign_gpus(VllmSettings(servers=2, gpus=(3, 0)), visible, 2) == ["7", "4"]
    with pytest.raises(InputError, match=r"GPUs 4, 5, 6, and 6 are visible"):
        assign_gpus(VllmSettings(servers=3), visible, 4)


@pytest.mark.skipif(bool(importlib.util.find_spec("vllm")), reason="vLLM is installed")
def test_missing_vllm_is_reported(train, capsys):
    assert main(train.build_arguments("sampling.backend=vllm", "run")) == 2
    assert "vLLM is not installed" in capsys.readouterr().err


def test_unresponsive_server_is_reported(train, capsys):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        settings = f"sampling.backend=vllm vllm.urls=[{url}] vllm.retries=0"
        assert main(train.build_arguments(settings, "run")) == 2
    assert url in capsys.readouterr().err and not (train.directory / "run").exists()


def test_server_off_loopback_needs_token(capsys, monkeypatch):
    monkeypatch.delenv("ROLLSCOPE_VLLM_TOKEN", raising=False)
    assert (
        command_line.invoke_command(
            serve_command.serve_vllm, "serve-vllm", ["model", "--address=0.0.0.0"]
        )
        == 2
    )
    assert "ROLLSCOPE_VLLM_TOKEN" in capsys.readouterr().err


def test_loopback_server_requires_local_token(tmp_path, monkeypatch):
    monkeypatch.delenv("ROLLSCOPE_VLLM_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "owner"))
    backend = SimpleNamespace(description=SimpleNamespace(model_dump=dict))
    routes = server.VllmRoutes(backend, tmp_path, None)
    with serve_in_thread(routes.build_app()) as url:
        routes._token = derive_local_token(httpx.URL(url).port)
        with pytest.raises(InputError, match="is not a Rollscope vLLM server"):  # It was let in.
            RemoteBackend(url, VllmSettings())
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
        with pytest.raises(InputError, match="returned 401"):
            RemoteBackend(url, VllmSettings())


def test_started_server_gets_engine_settings_as_options(monkeypatch, tmp_path):
    expected_args = EngineArgs("me/model", "main", None, "bfloat16", 2, 0.005, 512, True)
    serve_calls = []

    def record_popen(arguments, **_):
        raise SystemExit(
            command_line.invoke_command(serve_command.serve_vllm, "serve-vllm", arguments[4:])
        )

    monkeypatch.setattr(connection.subprocess, "Popen", record_popen)
    monkeypatch.setattr(server, "serve_engine", lambda *arguments: serve_calls.append(arguments))
    with pytest.raises(SystemExit), connection._run_server(expected_args, "", tmp_path / "log"):
        pass
    assert serve_calls == [(expected_args, "127.0.0.1", 0, None, True)]


class MockBackend:
    """A mock engine behind a real server."""

    description = EngineDescription(model="m", dtype="bfloat16", context_length=8, parameters={})

    def __init__(self):
        self.aborted, self.weights = threading.Event(), {}

    def load_from_directory(self, directory, weights_version):
        self.weights = {k: v for f in directory.iterdir() for k, v in load_file(f).items()}
        return _create_completed_future(compute_layer_checksums(self.weights.items()))

    def submit_job(self, job):
        return _create_completed_future([Future()])

    def abort_requests(self, completions):
        self.aborted.set()


def _create_completed_future(result):
    future = Future()
    future.set_result(result)
    return future


def test_every_server_gets_every_weight(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(weights, "BUCKET_BYTES", 2**20)
    shapes = {"a.0.w": (700, 1000), "a.0.b": (3,), "a.1.w": (5, 7), "scale": ()}
    sent_weights = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    sent_weights["a.1.t"] = torch.randn(4, 6).T
    holders = [MockBackend(), MockBackend()]
    apps = [
        server.VllmRoutes(h, tmp_path_factory.mktemp("staging"), None).build_app() for h in holders
    ]
    with serve_in_thread(apps[0]) as first, serve_in_thread(apps[1]) as second:
        servers = [RemoteBackend(url, VllmSettings()) for url in (first, second)]
        loaded_checksums = load_on_servers(
            servers, iter(sent_weights.items()), WeightsVersion(owner="0" * 32, version=1)
        )
    assert loaded_checksums == [compute_layer_checksums(sent_weights.items())] * 2
    for holder in holders:
        torch.testing.assert_close(holder.weights, sent_weights, rtol=0, atol=0)


def test_timed_out_generation_is_cancelled(tmp_path):
    holder = MockBackend()
    job = {"owner": "", "prompts": [], "stop_token_ids": [], "stop_texts": []}
    with serve_in_thread(server.VllmRoutes(holder, tmp_path, None).build_app()) as url:
        backend = RemoteBackend(url, VllmSettings(timeout_seconds=0.2, retries=0))
        with pytest.raises(ServiceError, match="did not respond"):
            backend.generate(CompletionJob(**job, temperature=1, top_k=0, top_p=1, min_tokens=0))
        assert holder.aborted.wait(30)


def test_engine_context_bounds_longest_prompt_tightly():
    config = build_config({"sampling.max_new_tokens": 100, "data.template": "{prompt} {prompt}"})
    rows = [
        DatasetRow("a", None, {}),
        DatasetRow("\N{SNOWMAN}" * 200, None, {}),
    ]  # Three bytes each.
    assert compute_required_context(config, rows, 10) == 10 + 256 + 2 * 600 + 100
    cut = build_config(config.to_dict(), {"data.max_prompt_tokens": 50})
    assert compute_required_context(cut, rows, 10) == 10 + 256 + 2 * 100 + 100


def test_extensible_kv_cache_is_disabled_where_vllm_has_it(monkeypatch):
    def build_llm(model, enable_extensible_kv_cache=None, **options):
        return SimpleNamespace(llm_engine=enable_extensible_kv_cache)

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=build_llm))
    monkeypatch.setattr(local, "require_vllm", lambda: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    fields = dict.fromkeys(
        (
            "model",
            "revision",
            "tokenizer",
            "dtype",
            "tensor_parallel",
            "memory_fraction",
            "context_length",
            "eager",
        )
    )
    assert local._start_engine(SimpleNamespace(**fields), False, False) is False


def test_sync_works_with_a_cpu_head_that_is_packed_on_first_use():
    """vLLM 0.36 sets `cpu_linear` to None after loading."""

    class QuantMethod:
        def process_weights_after_loading(self, layer):
            layer.cpu_linear = None

        def apply(self, layer, x, bias):
            layer.cpu_linear = layer.cpu_linear or torch.nn.functional.linear
            return layer.cpu_linear(x, layer.weight, bias)

    class ParallelLMHead(torch.nn.Embedding):
        quant_method, cpu_linear = QuantMethod(), None

    model = torch.nn.ModuleDict({"lm_head": ParallelLMHead(5, 3)})
    worker = SimpleNamespace(
        rank=0,
        get_model=lambda: model,
        reload_weights=lambda weights_iterator: None,
        parallel_config=SimpleNamespace(tensor_parallel_size=1),
        model_config=SimpleNamespace(dtype=torch.float32),
    )
    WeightAccess.rollscope_load(worker, [])
    expected = compute_layer_checksums(model.named_parameters())
    assert WeightAccess.rollscope_checksums(worker) == {
        key: str(value) for key, value in expected.items()
    }
