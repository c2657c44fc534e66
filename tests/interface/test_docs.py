import re
import runpy

from store import Run
from tests.trainer_harness import ROOT, read_column

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "sample_runs" / "README.md"]


def test_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["build_pages"]().items():
        assert path.read_text() == text, "run `make docs`"


def test_links_resolve():
    links = [(p, link) for p in PAGES for link in re.findall(r"\]\(([\w./-]+)[)#]", p.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_recorder_example_records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/recording.md").read_text(), re.DOTALL)[1])
    assert Run("runs/mine").signals()["reward"].tolist() == [0.5] * 3


def test_example_reward_and_task_train(train, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text("\n".join(code for code in examples if "async" not in code))
    run = train(f"steps=1 reward.function={tmp_path}/mine.py:reward")
    assert set(read_column(run, "SELECT name FROM reward_components")) == {"correct", "brevity"}
    run = train(f"steps=1 task.name={tmp_path}/mine.py:Reverse task.options.length=2", "task")
    assert read_column(run, "SELECT DISTINCT reward_error FROM rollouts") == [None]
