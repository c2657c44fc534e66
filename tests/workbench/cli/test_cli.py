import csv
import io
import json
import socket
import subprocess
import sys
import threading

import pytest

from tests.workbench.stores import ONSET, make_config, write_scripted_run
from workbench import cli
from workbench.jobs import job_set, queue
from workbench.server import launcher
from workbench.server.workspace import SAMPLES


@pytest.fixture
def rollscope(root, monkeypatch, capfd):
    monkeypatch.chdir(root)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["rollscope", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capfd.readouterr()

    return run


def test_sql_json_is_strict(rollscope):
    query = (
        "-- comment\nSELECT 'nan'::DOUBLE a, ['-inf'::FLOAT] b, NULL c, 1.5 d, DATE '2020-01-02' e"
    )
    code, out, _ = rollscope("sql", "failing", query, "--format", "json")

    assert code == 0
    assert json.loads(out) == [
        {"a": "NaN", "b": ["-Infinity"], "c": None, "d": 1.5, "e": "2020-01-02"}
    ]


def test_sql_csv_escapes_formulas_and_keeps_numbers(rollscope):
    query = """SELECT '=1+1' "@a", -1.5 b, '-2' c, '-2+3' d, NULL e, 'nan'::DOUBLE f, 'x\ny' g"""
    _, out, _ = rollscope("sql", "failing", query, "--format", "csv")

    assert list(csv.reader(io.StringIO(out))) == [
        ["'@a", *"bcdefg"],
        ["'=1+1", "-1.5", "-2", "'-2+3", "", "NaN", "x\ny"],
    ]


def test_sql_table_prints_markup_and_escapes_as_text(rollscope):
    _, out, _ = rollscope("sql", "failing", "fixed", "SELECT run_name, response FROM rollouts")

    assert "[red]a[/red] \\x1b[31m" in out and "fixed" in out
    assert "\x1b" not in out


def test_diagnose_exits_1_on_finding_0_without_and_3_with_nothing_to_check(rollscope, tmp_path):
    code, out, _ = rollscope("diagnose", "failing", "--json")
    finding = json.loads(out)["findings"][0]
    assert (code, finding["rule"]) == (1, "negative-kl")
    assert finding["onset_step"] == pytest.approx(ONSET, abs=1)

    # So that the suggested fix is an override.
    faulty_config = make_config("faults.score_padding_after_eos=true")
    write_scripted_run(path := tmp_path / "planted", failing=True, config=faulty_config)
    assert f"rollscope fork {path} --step 10" in rollscope("diagnose", str(path))[1]

    code, out, _ = rollscope("diagnose", "empty")
    assert code == 3 and "Nothing could be checked" in out
    assert rollscope("watch", "empty")[0] == 3
    assert rollscope("diagnose", str(SAMPLES / "sentiment-ppo"))[0] == 0


def test_runs_lists_a_corrupt_run_among_the_others(rollscope):
    rows = {row["run"]: row for row in json.loads(rollscope("runs", ".", "--json")[1])}
    assert (rows["fixed"]["parent"], rows["fixed"]["fork_step"]) == ("failing", 10)
    assert (rows["crashed"]["status"], rows["damaged"]["status"]) == ("failed", "unreadable")

    code, out, err = rollscope("runs", ".")
    assert code == 0 and "\n  fixed" in out and "damaged" in err


def test_watch_waits_for_a_trainer_that_is_still_loading(rollscope, tmp_path):
    path = tmp_path / "late"
    command = [sys.executable, "-c", "input()", "--out", str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as loading_process:

        def simulate_trainer():
            write_scripted_run(path, range(1, 3))
            loading_process.kill()

        (timer := threading.Timer(1, simulate_trainer)).start()
        _, out, err = rollscope("watch", str(path), "--wait=0", "--every=0.1")
        timer.join()

    assert "Waiting for the run" in err and "finished at step 2" in out


def test_noninteractive_queue_requires_a_signed_job_set(rollscope, tmp_path, monkeypatch):
    monkeypatch.setattr(queue, "run_queue", lambda *_: {"one": "done"})
    job = job_set.Job(name="one", arguments=["pocket-grpo", "reward.function=mine:score"])
    job_set.create_job_set(tmp_path / "grid", [job], job_set.Resources(), code=["mine:score"])
    assert rollscope("queue", str(tmp_path / "grid"))[0] == 0

    plan = tmp_path / "grid" / job_set.JOB_SET_FILE
    plan.write_text(plan.read_text().replace("mine:", "theirs:"))
    code, _, err = rollscope("queue", str(plan.parent))
    assert code == 2 and "theirs:score" in err
    assert rollscope("queue", str(plan.parent), "--trust-code")[0] == 0


def test_help_has_untruncated_summaries_and_no_python_types(rollscope):
    assert "gradient to rollouts and tokens." in " ".join(rollscope("--help")[1].split())
    assert "[OPTIONS] PATH...\n" in (help_text := rollscope("diagnose", "--help")[1])
    assert "<" not in help_text


def test_inapplicable_rule_is_reported(rollscope):
    assert (
        "does not apply  starvation: "
        in rollscope("diagnose", str(SAMPLES / "sentiment-a2c"), "--all")[1]
    )


def test_version(rollscope):
    code, out, _ = rollscope("--version")

    assert code == 0 and out.startswith("rollscope ")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sql", "absent", "SELECT 1"], "does not exist"),
        (["sql", "damaged", "SELECT 1"], "damaged"),
        (["sql", "failing"], "a run and a query"),
        (["sql", "failing", "FROM nothing"], "nothing"),
        (["sql", "failing", "SELECT 1", "--format", "xml"], "xml"),
        (["sql", "failing", "SELECT 1", "--fromat", "csv"], "No such option"),
        (["diagnose", "."], "is a directory of Rollscope runs. Name one"),
        (["diagnose", "damaged"], "damaged"),
        (["watch", "absent", "--wait=0"], "does not exist"),
        (["experiment", "custom-code", "--try", "kl.coef=0"], "--trust-code"),
        (["sweep", "custom-code", "--grid", "kl.coef=0,1"], "--trust-code"),
        (["sweep", "pocket-grpo", "--grid", "optimizer.lr=1e-4,0.0001"], "the same config"),
        (["sweep", "pocket-grpo", "--grid", "seed=1,2", "--seeds=3"], "the same config"),
        (["sweep", "pocket-grpo", "--grid", "data.eval_path=absent.csv"], "does not exist"),
        (["runs", "absent"], "does not exist"),
        (["ui", "absent"], "does not exist"),
        (["ui", "--port", "70000"], "--port"),
        (["demo", "stepz=3"], "Did you mean steps"),
        (["export", "absent", "--out", "model"], "does not exist"),
        (["export", "empty", "--out", "model"], "checkpoint"),
    ],
)
def test_bad_input_exits_2_with_its_cause(rollscope, arguments, cause):
    code, out, err = rollscope(*arguments)

    assert (code, out) == (2, "")
    assert cause in err and "Traceback" not in err


def test_busy_port_falls_back_to_the_next_free_port():
    with socket.create_server((launcher.LOOPBACK, 0)) as busy:
        port = busy.getsockname()[1]

        assert launcher.find_free_port(launcher.LOOPBACK, port) > port


def test_report_accepts_a_log_file(rollscope, tmp_path):
    norms = [0.5 + step % 3 / 100 for step in range(30)] + [40.0 * step for step in range(1, 11)]
    rows = [f"{step},0.5,{norm}" for step, norm in enumerate(norms, 1)]
    (log := tmp_path / "theirs.csv").write_text("\n".join(["step,reward,grad_norm", *rows]))

    code, out, err = rollscope("report", str(log))

    assert code == 0 and "step 31" in out and "40 steps" in err


def list_imported_modules(root, *arguments):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    command = [sys.executable, "-c", script + "from workbench.cli import main; main()", *arguments]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True)
    return set(process.stdout.splitlines()[-1].split())


def test_help_imports_no_command(root):
    assert not list_imported_modules(root, "--help") & {
        "store",
        "diagnosis",
        "pandas",
        "trainer.config",
    }


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["diagnose failing", "train --check", "index --help"])
def test_diagnose_and_check_import_no_training_dependency(root, arguments):
    heavy = {"torch", "transformers", "faiss", "huggingface_hub", "safetensors", "uvicorn"}
    loaded_modules = list_imported_modules(root, *arguments.split())
    assert "store" in loaded_modules and not loaded_modules & {*heavy, "streamlit", "hydra"}


@pytest.mark.parametrize(
    "arguments",
    [
        *("train pocket-grpo", "export failing --out model", "replay failing --step 1", "demo"),
        *("experiment failing", "sweep pocket-grpo", "index absent --out index"),
        *("serve-retrieval absent", "serve-vllm absent"),
    ],
)
def test_commands_without_the_train_extra_report_it(rollscope, monkeypatch, arguments):
    monkeypatch.setitem(sys.modules, "torch", None)
    code, out, err = rollscope(*arguments.split())

    assert (code, out, err.count("\n")) == (2, "", 1) and "needs the train extra" in err


def test_help_groups_commands_by_task(rollscope):
    code, out, _ = rollscope("--help")

    assert code == 0 and out.index("Diagnose:") < out.index("  replay ") < out.index("Test a fix:")


def test_train_help_omits_fault_injection_recipes(rollscope):
    code, out, _ = rollscope("train", "--help")

    assert code == 0 and "incident-starvation" not in out
    assert "pocket" in out and "docs/incidents.md" in out
