"""Correcting a metric mapping on the Import page, and the scope of a saved one."""

import pytest

from rollscope import InputError
from store import Run
from tests.workbench import stores
from tests.workbench.importers import logs
from tests.workbench.page_driver import get_text, visit_page
from workbench.cli.import_command import build_import_options
from workbench.importers.metric_mappings import get_saved_maps_directory
from workbench.importers.pipeline import import_run

TABLE = "step,reward,points,wobble\n" + "".join(f"{step},7,{step},0.5\n" for step in (1, 2, 3))


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr("sys.argv", ["app.py", str(tmp_path / "runs")])


def submit_log(log):
    app = visit_page("importing")
    app.text_area[1].set_value(log)
    app.text_input[0].set_value("mine")
    return app.button[0].click().run()


def click_button(app, label):
    next(button for button in app.button if button.label.startswith(label)).click().run()
    assert not app.exception, app.exception[0].stack_trace


def choose_metric(app, signal, metric):
    next(box for box in app.selectbox if box.key.endswith(f"-{signal}")).select(metric).run()


@pytest.mark.parametrize("signals", ["{reward: points}", "{}"])
def test_unscoped_saved_mapping_does_not_affect_other_trainers(imported, signals):
    get_saved_maps_directory().mkdir(parents=True)
    (get_saved_maps_directory() / "old.yaml").write_text(f"signals: {signals}\nignore: [reward]\n")
    trl_run, table_run = imported(logs.make_trl_log([1, 2])), imported(TABLE, "a.csv")

    assert trl_run.curve("reward") == {1: 0.01, 2: 0.02} and "old.yaml" not in trl_run.notes
    assert table_run.curve("reward").get(1) != 7 and "old.yaml" in table_run.notes


@pytest.mark.slow
def test_corrections_accumulate_in_the_named_run_and_can_be_saved_and_removed(tmp_path, imported):
    app = submit_log(TABLE)
    for signal, metric in (("reward", "points"), ("entropy", "wobble")):
        choose_metric(app, signal, metric)
        click_button(app, "Import again")

    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["mine"]
    curves = Run(tmp_path / "runs/mine").curves()
    assert curves.loc[3].to_dict() == {"reward": 3, "entropy": 0.5}

    click_button(app, "Save")
    assert imported(TABLE, "a.csv").curve("reward")[3] == 3
    assert imported(logs.make_trl_log([1], points=9, wobble=9)).curve("reward") == {1: 0.01}
    click_button(app, "Remove")
    assert imported(TABLE, "a.csv").curve("reward")[3] == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["step {0} | foo={0}.5 | bar=2 | baz=3", "{{'step': {0}, 'foo': {0}.5, 'bar': 2}}"]
)
def test_console_log_with_unknown_names_gets_form(tmp_path, line):
    app = submit_log("Loading\n" + "\n".join(line.format(step) for step in (1, 2, 3)))
    assert "map them to signals below" in get_text(app)

    choose_metric(app, "reward", "foo")
    click_button(app, "Import again")

    assert Run(tmp_path / "runs/mine").signals()["reward"].tolist() == [1.5, 2.5, 3.5]


def test_only_an_import_can_be_replaced(tmp_path):
    stores.write_scripted_run(tmp_path / "trained", [1])
    (tmp_path / "a.csv").write_text(TABLE)

    with pytest.raises(InputError, match="cannot be replaced"):
        import_run([tmp_path / "a.csv"], tmp_path / "trained", build_import_options(), True)
    assert Run(tmp_path / "trained").info().source == "rollscope"
