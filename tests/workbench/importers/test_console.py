import gzip
import math

import pytest

from diagnosis import diagnose
from tests.workbench.importers import logs

STEPS = range(1, 7)
RISING = {step: step / 100 for step in STEPS}


@pytest.mark.parametrize(
    ("write", "framework", "signal"),
    [
        (logs.make_verl_log, "verl", "reward"),
        (logs.make_trl_log, "trl", "reward/accuracy"),
        (logs.make_areal_log, "areal", "reward"),
        (logs.make_openrlhf_log, "openrlhf", "reward"),
        (logs.openrlhf_bars, "openrlhf", "reward"),
        (logs.make_slime_log, "slime", "reward"),
        (logs.make_trlx_log, "trlx", "loss"),
        (logs.make_swift_log, "ms-swift", "reward"),
        (logs.make_custom_log, "generic", "reward"),
    ],
)
def test_each_trainers_output(imported, write, framework, signal):
    run = imported("Step 1: add 3, so x = 5\n{'reward': 1.0, 'acc': 1}\n" + write(STEPS))

    assert (run.info().source, run.info().last_step) == (framework, 6)
    assert run.curve(signal) == pytest.approx(RISING)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: b"\0" * 9000 + b"caf\xe9 \xf0\x9f\n" + text.rstrip().encode(),
    ],
)
def test_log_is_independent_of_encoding_and_line_endings(imported, save):
    run = imported(save(logs.make_verl_log(STEPS)))

    assert run.curve("reward") == RISING
    assert run.curve("step_seconds") == dict.fromkeys(STEPS, 30)


def test_printed_values(imported):
    values = {"a__x": "np.float64(0.25)", "a__y": "tensor(-2., device='cuda:0')", "a__z": "-inf"}
    line = logs.verl_line(1, **values, actor__grad_norm="nan", a__w="[1, 2]", a__last="3")
    run = imported(line.rstrip() + " [repeated 3x across cluster]\n")

    assert [run.curve(f"a/{n}", "metrics")[1] for n in ("x", "y", "z", "last")] == [
        0.25,
        -2,
        -math.inf,
        3,
    ]
    assert math.isnan(run.curve("grad_norm")[1])
    assert "non-numeric values: 1" in run.notes


def test_colon_in_name_and_bar_right_after_value(imported):
    run = imported("step:1 - val/a:b/mean:0.5 - actor/entropy:0.25Training Progress: 1%| | 1/99\n")

    assert (run.curve("val/a:b/mean", "metrics"), run.curve("entropy")) == ({1: 0.5}, {1: 0.25})


@pytest.mark.parametrize(("gain", "severity"), [(0.02, "info"), (0, "warning")])
def test_slower_steps_from_longer_answers_are_fine_while_the_reward_rises(imported, gain, severity):
    lines = (
        logs.verl_line(
            step,
            critic__score__mean=0.1 + gain * step,
            response_length__mean=200 * (scale := 1 if step < 15 else 2.5),
            timing_s__step=30 * scale,
        )
        for step in range(1, 30)
    )
    findings = {finding.rule: finding for finding in diagnose(imported("".join(lines))).findings}

    assert (findings["slowdown"].cause, findings["slowdown"].severity) == (
        "longer-outputs",
        severity,
    )


@pytest.mark.parametrize("write", [logs.make_verl_log, logs.make_trl_log])
def test_truncated_value_is_skipped(imported, write):
    run = imported(write(STEPS)[: -7 if write is logs.make_verl_log else -3])
    last = "timing_s/step" if write is logs.make_verl_log else "epoch"

    assert run.curve("reward") == RISING
    assert list(run.curve(last, "metrics")) == [1, 2, 3, 4, 5]
    assert "truncated" in run.notes


def test_meanings_are_kept(imported):
    steps = range(1, 9)
    old = imported(logs.make_verl_log(steps, actor__ppo_kl=-5.0, timing_s__testing=20.0))
    k3 = imported(logs.make_verl_log(steps, actor__kl_loss=0.02))
    k1 = imported(logs.make_verl_log(steps, actor__kl_loss=-0.4))

    assert not diagnose(old).problems and old.curve("step_seconds")[1] == 10
    assert k3.curve("kl") == {} and k3.curve("kl_token")[1] == 0.02
    assert "negative-kl" in [skipped_rule.rule for skipped_rule in diagnose(k3).not_assessable]
    assert diagnose(k1).findings[0].rule == "negative-kl"
    assert imported(logs.make_areal_log([1])).curve("response_length") == {1: 200}


def test_restart_supersedes_steps_that_it_repeats(imported):
    again = logs.VERL_CONFIG.replace("3e-06", "1e-05") + "step:3 - val/test_score/a:0.9\n"
    log = (
        logs.VERL_CONFIG
        + logs.make_verl_log(STEPS)
        + again
        + logs.make_verl_log([4, 5], critic__score__mean=0.5)
    )
    run = imported(log)

    assert run.curve("reward") == {1: 0.01, 2: 0.02, 3: 0.03, 4: 0.5, 5: 0.5}
    assert run.rows("SELECT count(*) AS n FROM raw.signals WHERE name = 'reward'")[0]["n"] == 8
    assert run.info().config["optimizer"]["lr"] == 1e-5
    assert "supersedes 3 steps" in run.notes


def test_ranks_that_repeat_record_add_nothing(imported):
    order = [(0, 1), (0, 2), (1, 1), (1, 2), (0, 3), (1, 3)]
    labelled_log = "".join(logs.verl_line(s, f"[rank{r}]: ", a__rank=r) for r, s in order)
    unlabelled_log = "".join(logs.verl_line(step, "") for _, step in order)
    nodes = "".join(f"(Worker pid={r}) {logs.trl_record(s)}\n" for r, s in order)

    for log in (labelled_log, unlabelled_log, nodes):
        run = imported(log)
        assert run.curve("reward") == {1: 0.01, 2: 0.02, 3: 0.03}
        assert len(run.rows("FROM attempts")) == 1


def test_equal_steps_and_closing_records(imported):
    closing_record = (
        "{'eval_loss': 0.5, 'eval_reward': 0.7, 'epoch': 1}\n{'train_runtime': 9, 'epoch': 1}\n"
    )
    run = imported(f"{logs.trl_record(0)}\n" * 3 + closing_record)

    assert (run.info().last_step, run.curve("eval_reward")) == (3, {3: 0.7})


def test_suggested_fixes_use_the_trainers_setting_names(imported):
    run = imported(logs.VERL_CONFIG + logs.make_verl_log(range(1, 9), actor__kl_loss=-0.4))
    (finding,) = diagnose(run).problems

    assert [remedy.overrides for remedy in finding.remedies if remedy.overrides] == [
        {"actor_rollout_ref.rollout.top_k": -1, "actor_rollout_ref.rollout.top_p": 1.0},
        {"actor_rollout_ref.actor.kl_loss_type": "low_var_kl"},
    ]
    assert finding.cause is None and "stale-sampler" in [c.cause for c in finding.candidates]
    assert run.info().config["optimizer"]["lr"] == 3e-6
    assert b"hunter2" not in (run.path / "run.duckdb").read_bytes()


@pytest.mark.parametrize(
    ("start", "write"),
    [
        (
            "+ python3 -m verl.trainer.main_ppo a.b=1 c=2 actor_rollout_ref.rollout.n=6\n",
            logs.make_verl_log,
        ),
        ("Training parameters GRPOConfig(\nbeta=0.1,\nnum_generations=6,\n)\n", logs.make_trl_log),
        (
            "python -m openrlhf.cli.train --bf16 --a 1 --n_samples_per_prompt 6\n",
            logs.make_openrlhf_log,
        ),
        ("  n_samples_per_prompt ...... 6\n---- end of arguments ----\n", logs.make_slime_log),
    ],
)
def test_each_way_of_printing_a_config(imported, start, write):
    assert imported(start + write([1])).info().config["batch"]["group_size"] == 6


def _format_refill_lines(rounds):
    template = "num_prompt_in_batch=1 < prompt_bsz=16\nnum_gen_batches={}. Keep generating...\n"
    return "".join(map(template.format, range(1, rounds + 1)))


_TRACEBACK = 'Traceback (most recent call last):\n  File "verl/trainer/a.py", line 1\n    f()\n{}\n'
_OUT_OF_MEMORY = _TRACEBACK.format("torch.OutOfMemoryError: CUDA out of memory.")


@pytest.mark.parametrize(
    ("log", "findings"),
    [
        (_format_refill_lines(6), [("starvation", None)]),
        (_format_refill_lines(2), []),
        (_format_refill_lines(6) + logs.make_verl_log([1]), []),
        (_OUT_OF_MEMORY + _TRACEBACK.format("ChildFailedError: x"), [("crash", "out-of-memory")]),
        (_OUT_OF_MEMORY + logs.make_verl_log([1]), []),
        (
            "UserWarning: KL divergence is starting to become negative: -40.1\n",
            [("negative-kl", None)],
        ),
        ("UserWarning: KL divergence is starting to become negative: -1.1\n", []),
        (
            "The average ratio of batch (55.00) exceeds threshold 10.00.\n",
            [("loss-spike", "importance-ratio")],
        ),
        ("WARN: rank 0 grad_norm is not finite: nan\n", [("non-finite", None)]),
    ],
)
def test_messages_are_diagnosed_without_a_step(imported, log, findings):
    assert [(f.rule, f.cause) for f in diagnose(imported(log)).problems] == findings


_WATCHDOG = "[rank0]:[E ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout\n"
_BAR = "Training Progress: 5%|▌ | 6/100 [03:30<5:11:30, 20.72s/it]"


@pytest.mark.parametrize(
    ("ending", "severity", "template"),
    [
        (_OUT_OF_MEMORY, "warning", "out of memory"),
        (_BAR + "".join(f"[rank0]: {s}\n" for s in _OUT_OF_MEMORY.splitlines()), "warning", "CUDA"),
        (_WATCHDOG, None, "Watchdog"),
        ("Fatal Python error: Segmentation fault\n", "warning", "Segmentation"),
    ],
)
def test_late_crash_is_in_the_headline(imported, ending, severity, template):
    result = diagnose(imported(logs.make_verl_log(STEPS) + ending))
    (crash,) = (finding for finding in result.findings if finding.rule == "crash")

    assert result.headline.startswith("The run ended with an error at step 7")
    assert template in " ".join(crash.evidence) and severity in (None, crash.severity)


def test_running_out_of_memory_names_the_trainers_settings(imported):
    (crash,) = diagnose(imported(logs.make_verl_log(STEPS) + _OUT_OF_MEMORY)).problems

    assert any("ppo_micro_batch_size_per_gpu" in remedy.why for remedy in crash.remedies)


def test_repeatedly_caught_error_does_not_end_run(imported):
    caught = _TRACEBACK.format("TimeoutError: the grader took too long")

    assert (
        "crash"
        in diagnose(imported("".join(logs.make_verl_log([s]) + caught for s in STEPS))).clear
    )


def test_slurms_error_file_is_read_beside_its_output(imported, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/slurm-1.out").write_text(logs.make_verl_log(STEPS))
    (tmp_path / "job/slurm-1.err").write_text(_OUT_OF_MEMORY)
    (crash,) = diagnose(imported([tmp_path / "job"])).problems

    assert (crash.cause, crash.onset_step) == ("out-of-memory", 7)


def test_container_json_log(imported):
    lines = logs.make_verl_log(STEPS).splitlines(keepends=True)
    run = imported(
        logs.format_jsonl({"log": line, "stream": "stdout"} for line in lines), "c-json.log"
    )

    assert run.curve("reward") == pytest.approx(RISING)


def test_counted_onset_is_placed_on_progress_bar(imported):
    text = logs.make_trl_log(range(10, 200, 10)) + logs.make_trl_log([200], grad_norm=900.0)
    (finding,) = diagnose(imported(text)).problems

    assert finding.onset_step == 20 and "20 is step 200" in finding.evidence[0]


def test_dictionary_printed_by_the_reward_is_not_a_step(imported):
    stray = "{'reward': 9.0, 'reward_std': 0.0, 'kl': 5.0}\n"
    run = imported("".join(logs.make_trl_log([step]) + stray for step in STEPS))

    assert run.curve("reward") == pytest.approx(RISING)


def test_mapped_name_that_log_lacks_is_noted(imported, tmp_path):
    (tmp_path / "map.yaml").write_text("signals:\n  reward: my/scroe\n")

    assert "my/scroe" in imported(logs.make_verl_log(STEPS), maps=[tmp_path / "map.yaml"]).notes
