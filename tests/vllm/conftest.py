"""Real vLLM. Each run is a process of its own, since an engine leaves global state behind."""

import importlib.util
import subprocess
import sys
from contextlib import contextmanager

import pytest

from store import Run
from tests import tiny_models
from tests.trainer_harness import ROOT, TrainerHarness, run_trainer_process

ROLLSCOPE = (sys.executable, "-c", "from workbench.cli import main; main()")


@pytest.fixture(scope="session", autouse=True)
def installed():
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM; `make test-vllm` installs it and runs these")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Grouped attention and a tied head, with the smallest head size that vLLM takes."""
    sizes = {"hidden_size": 128, "intermediate_size": 64, "initializer_range": 0.05}
    return tiny_models.save_model(
        tmp_path_factory.mktemp("model"), tie_word_embeddings=True, **sizes
    )


class VllmTrainer(TrainerHarness):
    def __call__(self, settings="", name="run", exit_code=0, **options):
        arguments = self.build_arguments(f"sampling.backend=vllm {settings}", name)
        return self.run_with_arguments(arguments, self.directory / name, exit_code, **options)

    def run_with_arguments(self, arguments, path, exit_code=0, **options):
        done = run_trainer_process(arguments, **options)
        assert done.returncode == exit_code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return Run(path) if exit_code != 2 else done.stderr


@pytest.fixture
def vllm(model, tmp_path):
    return VllmTrainer(model, tmp_path)


@contextmanager
def run_server(model, *flags, port=0):
    options = ["--tokenizer", f"{model}/tokenizer", "--dtype=float32", f"--port={port}", *flags]
    arguments = [*ROLLSCOPE, "serve-vllm", str(model), "--memory-fraction=0.2", *options]
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(line for line in process.stdout if "Listening" in line).split()[-1]
        finally:
            process.terminate()


@pytest.fixture(scope="session")
def server(model):
    with run_server(model) as (_, url):
        yield url
