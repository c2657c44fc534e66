"""The public names of the installed Rollscope. Run this file to print them for a new release."""

import contextlib
import io
import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import get_args
from unittest import mock

import typer

import workbench
from diagnosis import RULES
from rollscope.signals.definitions import SIGNALS
from store.replays import Replay
from store.schema.views import VIEWS
from trainer.config import get_setting_fields, list_recipe_names
from workbench import cli
from workbench.cli.commands import COMMANDS, load_command
from workbench.experiments.verdicts import ArmVerdict, ExperimentVerdict

ROOT = Path(workbench.__file__).parent.parent
SAMPLES = ROOT / "sample_runs"


def list_commands_and_flags():
    names = []
    for command in COMMANDS:
        app = typer.Typer(add_completion=False)
        app.command()(load_command(command))
        options = (
            option for parameter in typer.main.get_command(app).params for option in parameter.opts
        )
        names += [command, *(f"{command} {option}" for option in options if option[0] == "-")]
    return names


def list_thresholds():
    page = runpy.run_path(str(ROOT / "docs" / "generate.py"))["build_rules_page"]()
    cells = (line.split("`")[1] for line in "\n".join(page).splitlines() if line.startswith("| `"))
    return [name for name in cells if "." in name]


def run_json_command(*arguments):
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["rollscope", *map(str, arguments), "--json"]),
        contextlib.redirect_stdout(output),
        contextlib.suppress(SystemExit),
    ):
        cli.main()
    return json.loads(output.getvalue())


def list_key_paths(value, prefix):
    """Keys that are data, such as the settings in `overrides`, are left out."""
    if isinstance(value, list):
        return [path for item in value for path in list_key_paths(item, prefix)]
    if not isinstance(value, dict) or prefix.endswith(("overrides", "parts", "phases", "changes")):
        return []
    return [
        path
        for key, item in value.items()
        for path in (f"{prefix}.{key}", *list_key_paths(item, f"{prefix}.{key}"))
    ]


def list_json_keys():
    failing_run, fixed_run = SAMPLES / "negative-kl", SAMPLES / "negative-kl-fixed"
    with tempfile.TemporaryDirectory() as directory:
        reward = Path(directory, "reward.py")
        reward.write_text("def score(response):\n    return len(response)\n")
        commands = {
            "runs": [SAMPLES],
            "diagnose": [failing_run],
            "verdict": ["--control", failing_run, "--fix", fixed_run],
            "rescore": [SAMPLES / "reward-hacking", f"--reward={reward}:score"],
            "plan": ["pocket-grpo", "--gpus=1", "--gpu-memory=80"],
        }
        results = {name: run_json_command(name, *arguments) for name, arguments in commands.items()}
    return [
        *(path for name, result in results.items() for path in list_key_paths(result, name)),
        *(f"experiment.{key}" for key in ExperimentVerdict.model_fields),
        *(f"experiment.arms.{key}" for key in ArmVerdict.model_fields),
        *(f"replay.{key}" for key in Replay.model_fields),
        *(
            f"replay.rollouts.{key}"
            for key in get_args(Replay.model_fields["rollouts"].annotation)[0].model_fields
        ),
    ]


LISTERS = {
    "commands": list_commands_and_flags,
    "settings": lambda: list(get_setting_fields()),
    "recipes": list_recipe_names,
    "rules": lambda: [
        name for rule in RULES for name in (rule.name, *(f"{rule.name} {c}" for c in rule.causes))
    ],
    "thresholds": list_thresholds,
    "columns": lambda: [
        f"{name}.{column.name}" for name, view in VIEWS.items() for column in view.table.columns
    ],
    "signals": lambda: list(SIGNALS),
    "json_keys": list_json_keys,
}

if __name__ == "__main__":
    print(json.dumps({kind: sorted(set(lister())) for kind, lister in LISTERS.items()}, indent=0))
