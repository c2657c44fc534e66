"""The verl and slime adapters, on stubs of the upstream functions that they wrap."""

import json
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from rollscope import rollout_parser
from rollscope.hooks.hook_config import HookConfig
from rollscope.slime import hooks as slime_hooks
from rollscope.verl import launcher

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


@pytest.fixture
def start_ray(tmp_path, monkeypatch):
    """Returns the variables of the workers, merged in verl's order and then in Ray's."""

    def init_ray(runtime_env):
        job = json.loads(os.environ[JOB_CONFIG])["runtime_env"]["env_vars"]
        assert not job.keys() & runtime_env["env_vars"].keys(), "Ray refuses the conflict"
        return job | runtime_env["env_vars"]

    def start_job(job_variables, user_variables):
        ray, verl = SimpleNamespace(init=init_ray), SimpleNamespace(get_ppo_ray_runtime_env=dict)
        monkeypatch.setitem(sys.modules, "ray", ray)
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/hook")
        monkeypatch.setenv(JOB_CONFIG, json.dumps({"runtime_env": {"env_vars": job_variables}}))
        launcher.patch_module(verl, HookConfig(str(tmp_path)))
        defaults = verl.get_ppo_ray_runtime_env().get("env_vars", {})
        return ray.init(runtime_env={"env_vars": defaults | user_variables})

    return start_job


def test_hook_precedes_the_pythonpath_of_verls_config(start_ray, tmp_path):
    assert start_ray({}, {"PYTHONPATH": "/mine"}) == {"PYTHONPATH": f"{tmp_path}/hook:/mine"}


def test_submitted_job_may_set_pythonpath(start_ray, tmp_path):
    job_variables = {"PYTHONPATH": f"{tmp_path}/hook:/mine", "OTHER": "1"}

    assert start_ray(job_variables, {}) == job_variables


def test_verl_bypass_mode_has_no_trainer_log_probabilities(monkeypatch):
    row = {"prompts": [1], "responses": [2, 3], "response_mask": [1, 1]}
    row |= dict.fromkeys(("rollout_log_probs", "old_log_probs"), (-1.0, -2.0))

    def read_fields(select_fields, **_):
        return {name: [np.array(row[name])] for name in select_fields if name in row}

    monkeypatch.setitem(sys.modules, "transfer_queue", SimpleNamespace(kv_batch_get=read_fields))
    monkeypatch.delitem(sys.modules, "rollscope.verl.batches", raising=False)
    from rollscope.verl.batches import TrajectoryReader

    class Tokenizer:
        eos_token_id = 3

        def __call__(self, *_, **__):
            return SimpleNamespace(input_ids=[0])

        def decode(self, ids, **_):
            return "a" * len(ids)

    def measure_gap(bypass_mode):
        config = SimpleNamespace(
            algorithm={"rollout_correction": {"bypass_mode": bypass_mode}},
            actor_rollout_ref=SimpleNamespace(rollout=SimpleNamespace(response_length=8)),
        )
        batches = TrajectoryReader(SimpleNamespace(tokenizer=Tokenizer(), config=config))
        (rollout,) = batches.read_rollouts({"prompt_0_0": {}}, "train")
        return rollout_parser.parse_rollout(rollout, 0)[1].rollouts[0].summary["sampler_gap"]

    assert (measure_gap(False), measure_gap(True)) == (0, None)


SLIME_0_3_1 = {
    "utils/logging_utils.py": "def log(*_): ...\ndef finish_tracking(_): ...",
    "ray/rollout.py": """
def _log_rollout_data(rollout_id, args, *_): print(args.custom_rollout_log_function_path)
def _log_eval_rollout_data(rollout_id, args, *_): ...
""",
}


def test_slime_0_3_1_gets_the_hooks(tmp_path):
    for name, source in SLIME_0_3_1.items():
        (tmp_path / "slime" / name).parent.mkdir(parents=True)
        (tmp_path / "slime" / name).write_text(source)
    plan = HookConfig(str(tmp_path / "run"))
    plan.install_hooks()
    script = """
import argparse, slime.ray.rollout, slime.utils.logging_utils as logging
slime.ray.rollout._log_rollout_data(0, argparse.Namespace(custom_rollout_log_function_path=None))
print(hasattr(logging.log, "__wrapped__"))
"""
    environment = os.environ | {"PYTHONPATH": str(plan.directory)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)

    assert output.split() == [b"rollscope.slime.hooks.log_rollout", b"True"]


def test_slime_without_a_rollout_hook_retains_no_group(tmp_path, monkeypatch):
    monkeypatch.setattr(slime_hooks, "_listener", None)
    module = SimpleNamespace(generate_rollout_async=print, call_dynamic_filter=print)
    slime_hooks.attach_rollout(module, HookConfig(str(tmp_path)))
    group = np.zeros(1)
    reference = weakref.ref(group)
    slime_hooks.capture_all_samples(None, [group])
    del group

    assert reference() is None


def test_prompt_id_depends_on_the_content_of_an_image():
    class Image:
        size, getpixel = (1, 1), None

        def __init__(self, pixels):
            self.tobytes = lambda: pixels

    images = [Image(b"a"), Image(b"a"), Image(b"b")]
    prompts = [[{"role": "user", "content": [{"type": "image", "image": i}]}] for i in images]
    first, same, other = (
        rollout_parser.parse_rollout({"prompt": p, "response": ""}, 0)[0] for p in prompts
    )

    assert first == same != other
