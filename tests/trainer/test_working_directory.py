"""`rollscope train` in a project whose modules have the names of our packages."""

import subprocess
import sys
from pathlib import Path

import pytest

from store import Run
from tests.trainer_harness import read_column

PROJECT = {
    "store.py": "PRICE = 3.0",
    "pages/prices.py": "import store\nDOUBLE = 2 * store.PRICE",
    "trainer.py": "def reward(response):\n    from store import PRICE\n    return PRICE",
    "mine.py": "import pages.prices\ndef reward(response):\n    return pages.prices.DOUBLE",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "reward"),
    [
        ("reward.function=trainer:reward", 3),
        pytest.param("reward.function=mine:reward --processes 2", 6, marks=pytest.mark.long),
    ],
)
def test_user_modules_do_not_shadow_rollscope_packages(tmp_path, arguments, reward):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    command = [Path(sys.executable).with_name("rollscope"), "train", "pocket-grpo", "--out=run"]
    command += ["steps=1", "warmup.steps=0", *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert read_column(Run(tmp_path / "run"), "SELECT DISTINCT reward FROM rollouts") == [reward]
