"""Episodes through vLLM: its stop text, and contexts that grow by observations."""

from store import Run
from tests.trainer.tasks.search.conftest import agent, search, world  # noqa: F401
from tests.trainer_harness import GRPO, read_column, run_trainer_process


def test_episodes_stay_in_sync(search):  # noqa: F811
    done = run_trainer_process(search.build_arguments(f"{GRPO} sampling.backend=vllm", "run"))
    assert done.returncode == 0, done.stderr
    run = Run(search.directory / "run")
    assert max(run.signals()["sampler_gap_abs"]) < 1e-4
    actions = read_column(run, "SELECT action FROM turns WHERE turn > 0 AND outcome = 'answer'")
    assert actions and all(action.endswith("</answer>") for action in actions)
