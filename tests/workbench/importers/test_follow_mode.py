import json
import subprocess
import sys
import time

import pytest

from rollscope import InputError
from store import Run, catalog
from tests.workbench.importers import logs
from tests.workbench.page_driver import get_text, visit_page
from workbench.cli.import_command import build_import_options
from workbench.importers import followed_file, json_files, pipeline
from workbench.jobs import launch

CAUGHT = 'Traceback (most recent call last):\n  File "r.py", line 3, in score\nValueError: bad\n'
UNCAUGHT = CAUGHT.replace("in score", "in <module>")


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Follows a path while a script changes it. Each `yield` lets that many seconds pass."""

    def run(path, modify_files):
        out, clock, stages = tmp_path / "run", [1000.0], modify_files()
        next(stages)

        def advance_script(_):
            seconds = next(stages, "stop")
            if seconds == "stop":
                raise KeyboardInterrupt
            clock[0] += seconds or 1

        monkeypatch.setattr(pipeline, "sleep", advance_script)
        monkeypatch.setattr(pipeline, "monotonic", lambda: clock[0])
        pipeline.follow_run([path], out, build_import_options(), 1, print)
        followed_run = Run(out)
        followed_run.stages_left = len(list(stages))
        followed_run.rewards = {s: round(v, 4) for s, v in followed_run.signals()["reward"].items()}
        followed_run.warnings = " ".join(followed_run.table("events", kind="warning").message)
        return followed_run

    return run


def _append_text(path, content):
    with path.open("a") as file:
        file.write(content)


def _compute_rewards(steps):
    return {step: step / 100 for step in steps}


def _format_state(steps):
    return json.dumps({"log_history": [logs.trl_record(s) | {"step": s} for s in steps]})


def _file_logger(steps, gain=0):
    return logs.format_jsonl(
        {"step": s, "data": {"critic/score/mean": s / 100 + gain}} for s in steps
    )


FORMATS = {
    "a.log": logs.make_verl_log,
    "a.csv": logs.make_table,
    "a.jsonl": _file_logger,
    "a.json": _format_state,
}


@pytest.mark.parametrize("name", FORMATS)
def test_growing_file_is_read_once_and_never_in_mid_line(tmp_path, follow, name):
    path, write, seen = tmp_path / name, FORMATS[name], []

    def modify_files():
        path.write_text("")
        yield
        for content in (write([1, 2]), write([1, 2, 3])[:-4], write([1, 2, 3, 4])):
            path.write_text(content)
            yield
            seen.append(
                (Run(tmp_path / "run").info().status, Run(tmp_path / "run").info().last_step)
            )

    run = follow(path, modify_files)

    assert seen == [("running", 2), ("running", 2), ("running", 4)]
    assert run.rewards == _compute_rewards([1, 2, 3, 4]) and len(run.table("attempts")) == 1
    assert run.info().status == "stopped"


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("overwrite", [True, False])
def test_rewritten_file_loses_no_step(tmp_path, follow, name, overwrite):
    path, write = tmp_path / name, FORMATS[name]

    def modify_files():
        for steps in (range(1, 21), range(21, 46), range(40, 51)):
            target = path if overwrite else tmp_path / "next"
            target.write_text(write(steps))
            target.replace(path)
            yield

    run = follow(path, modify_files)

    assert run.rewards == _compute_rewards(range(1, 51)) and len(run.table("attempts")) == 1


def test_resume_that_erases_file_supersedes_steps_that_it_repeats(tmp_path, follow):
    path = tmp_path / "metrics.jsonl"

    def modify_files():
        for content in (_file_logger(range(1, 7)), "", _file_logger([4, 5], gain=1)):
            path.write_text(content)
            yield

    assert follow(path, modify_files).rewards == _compute_rewards([1, 2, 3]) | {4: 1.04, 5: 1.05}


def test_only_new_lines_are_parsed(tmp_path, follow, monkeypatch):
    path, parsed = tmp_path / "metrics.jsonl", []

    def modify_files():
        path.write_text(_file_logger(range(1, 301)))
        yield
        monkeypatch.setattr(
            json_files, "parse_json", lambda line: parsed.append(line) or json.loads(line)
        )
        yield _append_text(path, _file_logger([301, 302]))

    assert (
        follow(path, modify_files).rewards == _compute_rewards(range(1, 303)) and len(parsed) == 2
    )


@pytest.mark.parametrize("write", [logs.event_file, logs.wandb_file])
def test_tracker_file_is_followed_through_half_written_record(tmp_path, follow, write):
    path, full_content = tmp_path / "tracked", write(range(1, 261))

    def modify_files():
        for size in (len(full_content) // 4, len(full_content) * 9 // 10 + 3, len(full_content)):
            path.write_bytes(full_content[:size])
            yield

    assert list(follow(path, modify_files).rewards) == list(range(1, 261))


def test_row_with_unterminated_quote_is_deferred(tmp_path, follow):
    path = tmp_path / "a.csv"

    def modify_files():
        rows = "".join(f"{step},{step / 100},fine\n" for step in range(1, 251))
        path.write_text(f'step,reward,note\n{rows}251,2.51,"two\n')
        yield
        yield 30
        yield _append_text(path, 'lines"\n252,2.52,no line end')
        yield 30

    assert follow(path, modify_files).rewards == _compute_rewards(range(1, 253))


def test_caught_error_before_long_step_does_not_end_it(tmp_path, follow):
    path = tmp_path / "train.log"

    def modify_files():
        path.write_text(logs.make_verl_log([1, 2]) + CAUGHT)
        yield
        yield 900
        yield _append_text(path, logs.make_verl_log([3]) + CAUGHT)

    run = follow(path, modify_files)

    assert (list(run.rewards), run.info().status) == ([1, 2, 3], "stopped")


def test_uncaught_error_ends_following_once_the_log_is_closed(tmp_path, follow):
    path = tmp_path / "train.log"

    def modify_files():
        path.write_text(logs.make_verl_log([1, 2]) + UNCAUGHT)
        with path.open("a") as log:
            trainer = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
        yield
        yield 9000
        trainer.communicate()
        yield 100
        yield

    run = follow(path, modify_files)

    assert (run.info().status, run.info().ending, run.stages_left) == (
        "failed",
        "ValueError: bad",
        1,
    )


@pytest.mark.parametrize("named", ["job/train.log", "job"])
def test_renamed_log_is_followed_and_then_its_successor(tmp_path, follow, named):
    log, old = tmp_path / "job/train.log", tmp_path / "job/old.log"
    log.parent.mkdir()

    def modify_files():
        log.write_text(logs.make_trl_log([1, 2]))
        yield
        log.rename(old)
        yield _append_text(old, logs.make_trl_log([3]))
        _append_text(old, logs.make_trl_log([4]))
        log.write_text(logs.make_trl_log([5]))
        yield

    run = follow(tmp_path / named, modify_files)

    assert (run.rewards, run.info().status) == (_compute_rewards(range(1, 6)), "stopped")


def test_second_log_in_the_directory_is_reported_and_not_followed(tmp_path, follow):
    log = tmp_path / "job/train.log"
    log.parent.mkdir()

    def modify_files():
        log.write_text(logs.make_verl_log([1, 2]))
        yield
        log.with_name("server.log").write_text("Listening.\n")
        yield
        yield _append_text(log, logs.make_verl_log([3]))

    run = follow(log.parent, modify_files)

    assert list(run.rewards) == [1, 2, 3] and "server.log has appeared" in run.warnings


def test_half_written_dump_keeps_its_groups_and_rewritten_one_replaces_them(tmp_path, follow):
    dumps, full_content = tmp_path / "dumps", logs.verl_dump(2, [0, 0, 1, 1])
    dumps.mkdir()

    def modify_files():
        (dumps / "1.jsonl").write_text(logs.verl_dump(1, [0, 1, 1, 1]))
        (dumps / "2.jsonl").write_text(full_content[: len(full_content) // 2 + 5])
        yield
        yield from (5, 5, 5)
        (dumps / "2.jsonl").write_text(full_content)
        yield
        yield
        assert Run(tmp_path / "run").table("groups")["size"].tolist() == [2] * 4
        (dumps / "2.jsonl").write_text(logs.verl_dump(2, [0, 0, 0, 1]))
        yield

    run = follow(dumps, modify_files)

    assert run.table("groups")["size"].tolist() == [2] * 4 and run.rewards == {1: 0.75, 2: 0.25}


@pytest.mark.slow
def test_follower_with_no_step_is_listed_alone_and_can_be_stopped(tmp_path):
    (tmp_path / "train.log").write_text("Loading.\n")
    out = tmp_path / "runs" / "live"
    command = [sys.executable, "-c", "from workbench.cli import main; main()", "import"]
    command += [tmp_path / "train.log", "--follow", "--out", out]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as follower:
        while not catalog.find([out.parent]) and follower.poll() is None:
            time.sleep(0.05)
        with pytest.raises(InputError, match="already following"):
            pipeline.follow_run([tmp_path / "train.log"], out, build_import_options(), 1, print)
        launch.stop_run(out)
        follower.wait(30)

    assert not out.exists()


@pytest.mark.slow
def test_page_names_bad_path_and_imports_good_one_once(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["app.py", str(tmp_path / "runs")])
    (tmp_path / "job.log").write_text(logs.make_verl_log(range(1, 9), actor__kl_loss=-0.4))
    app = visit_page("importing")
    app.text_area[0].set_value(str(tmp_path / "absent.log"))
    assert "absent.log does not exist" in get_text(app.button[0].click().run())

    app.text_area[0].set_value(str(tmp_path / "job.log"))
    assert "Read verl (console): 8 steps" in get_text(app.button[0].click().run())
    assert app.text_area[0].value == ""
    again = visit_page("importing")
    again.text_area[0].set_value(str(tmp_path / "job.log"))
    assert "8 steps" in get_text(again.button[0].click().run())
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["job"]
    page_text = get_text(visit_page("diagnosis", run="job"))
    assert "went negative" in page_text and "actor_rollout_ref" in page_text


@pytest.mark.parametrize(("copy", "lost"), [("train.log.1", []), ("old/train.log", [4, 5])])
def test_steps_written_just_before_a_rotation_are_read_or_named(tmp_path, follow, copy, lost):
    log = tmp_path / "train.log"
    (tmp_path / "old").mkdir()

    def modify_files():
        log.write_text(logs.make_verl_log([1, 2, 3]))
        yield
        _append_text(log, logs.make_verl_log([4, 5]))
        (tmp_path / copy).write_text(log.read_text())
        log.write_text("")
        yield
        yield _append_text(log, logs.make_verl_log([6, 7]))

    run = follow(log, modify_files)

    assert list(run.rewards) == [step for step in range(1, 8) if step not in lost]
    gaps = run.table("events", kind="gap")
    assert list(gaps.step) == lost[:1]
    assert all("between steps 3 and 6" in message for message in gaps.message)


def test_trainer_that_holds_its_new_empty_log_is_alive(tmp_path, follow):
    log = tmp_path / "train.log"

    def start_writer():
        with log.open("a") as file:
            return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)

    def modify_files():
        log.write_text(logs.make_verl_log([1, 2]) + UNCAUGHT)
        trainer = start_writer()
        yield
        yield
        trainer.communicate()
        log.rename(tmp_path / "train.log.1")
        trainer = start_writer()
        yield 100
        yield _append_text(log, logs.make_verl_log([3]))
        trainer.communicate()

    assert list(follow(log, modify_files).rewards) == [1, 2, 3]


def test_change_in_middle_of_long_file_is_noticed(tmp_path, follow):
    path = tmp_path / "a.jsonl"

    def modify_files():
        path.write_text(_file_logger(range(1, 401)))
        yield
        path.write_text(_file_logger(range(1, 403)).replace('mean": 2.0}', 'mean": 0.1}'))
        yield

    rewards = follow(path, modify_files).rewards

    assert (len(rewards), rewards[200]) == (402, 0.1)


@pytest.mark.parametrize("last_step", [400, 402])
def test_equal_length_rewrite_between_compared_ends_is_noticed(
    tmp_path, follow, monkeypatch, last_step
):
    monkeypatch.setattr(followed_file, "_EDGE_BYTES", 256)
    path = tmp_path / "a.jsonl"

    def modify_files():
        path.write_text(_file_logger(range(1, 401)))
        yield
        path.write_text(_file_logger(range(1, last_step + 1)).replace('n": 2.0}', 'n": 0.1}'))
        yield

    rewards = follow(path, modify_files).rewards

    assert (len(rewards), rewards[200]) == (last_step, 0.1)


def test_stopped_follower_does_not_report_that_run_finished(tmp_path, follow):
    def modify_files():
        yield _append_text(tmp_path / "train.log", logs.make_verl_log([1, 2]))

    assert follow(tmp_path / "train.log", modify_files).info().status == "stopped"


def test_followed_slime_log_has_one_signal_value_per_batch(tmp_path, follow):
    log = tmp_path / "train.log"

    def modify_files():
        for line in logs.make_slime_log(range(4)).splitlines(keepends=True):
            yield _append_text(log, line)

    run = follow(log, modify_files)

    assert run.table("signals", name="grad_norm").step.tolist() == [0, 1, 2, 3]


def test_followed_dump_that_resume_appends_to_has_each_step_once(tmp_path, follow):
    dump = tmp_path / "rollouts.jsonl"

    def modify_files():
        for step, score in ((1, 0), (2, 0), (3, 0), (2, 1), (3, 1)):
            yield _append_text(dump, logs.verl_dump(step, [score] * 4))
            yield 100

    run = follow(dump, modify_files)

    assert (run.rewards, len(run.rows("FROM rollouts"))) == ({1: 0, 2: 1, 3: 1}, 12)
