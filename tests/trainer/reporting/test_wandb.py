"""Real W&B logging, read back from the file that the library writes."""

from store import Run
from tests.trainer_harness import PPO
from workbench.cli.import_command import build_import_options
from workbench.importers.pipeline import import_run

CLASSIC = (
    "env/reward_mean env/reward_std objective/kl_coef objective/kl objective/entropy "
    "ppo/std_scores ppo/mean_scores ppo/learning_rate ppo/mean_non_score_reward ppo/loss/value "
    "ppo/loss/total ppo/loss/policy ppo/policy/advantages_mean ppo/policy/approxkl "
    "ppo/policy/clipfrac ppo/policy/entropy ppo/returns/mean ppo/returns/var"
)


def test_offline_run_holds_store_values(train, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = train(f"{PPO} wandb.mode=offline data.holdout=4 eval.before_training=true")
    import_run([run.path / "wandb"], train.directory / "mirror", build_import_options())
    logged_values, stored_values = (
        {(row["step"], row["name"]): row["value"] for row in source.rows("FROM metrics")}
        for source in (Run(train.directory / "mirror"), run)
    )
    assert logged_values == stored_values
    assert {(4, name) for name in CLASSIC.split()} | {(0, "eval_reward")} <= set(logged_values)


def test_wandb_failure_does_not_stop_training(train):
    run = train(f"{PPO} steps=1 wandb.mode=offline wandb.project=no/slashes")
    assert run.info().status == "finished"
    assert run.rows("FROM events WHERE message LIKE 'W&B logging is off%'")
