"""Every name that the released docs show keeps its spelling."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from tests.interface.inventory import LISTERS

RELEASED_NAMES = json.loads(Path(__file__).with_name("released_names.json").read_text())
REMOVED_COMMANDS = {"measure"}
"""Each has its upgrade step in CHANGELOG.md."""
PYTHON_PARAMETERS = {
    "rollscope:Recorder": "path config source resume_step",
    "rollscope:Recorder.log_step": "step metrics signals rollouts eval_rollouts timings",
    "rollscope:Recorder.log_event": "message",
    "rollscope:Recorder.log_gap": "step message",
    "rollscope:Recorder.close": "",
    "rollscope.trl:RollscopeCallback": "trainer",
    "store:Recorder": "",
    "store:InputError.args": "",
    "store:worst_tokens": "run limit",
    "store:Run.curves": "",
    "store:Run.table": "name",
    "store:Run.query": "sql parameters",
    "store:Run.arrow": "sql",
    "store:Run.rows": "sql",
    "store:Run.signals": "",
    "store:Run.info": "",
    "store:Run.checkpoints": "",
    "store:Run.snapshot": "",
    "store:catalog.find": "",
    "diagnosis:diagnose": "run through_step",
    "diagnosis:Thresholds.parse": "",
    "diagnosis:Diagnosis.headline": "",
    "diagnosis:Diagnosis.problems": "",
    "diagnosis:Diagnosis.worst": "",
    "diagnosis.evidence:Evidence": "run",
    "diagnosis.reference:describe": "rule",
    "diagnosis.analyses.kl:kl_parts": "evidence by first last",
    "diagnosis.analyses.groups:flat_groups": "evidence first last",
    "diagnosis.analyses.groups:pass_rates": "evidence first last steps_per_cell",
    "diagnosis.analyses.groups:preview_filter": "evidence rule first last",
    "diagnosis.analyses.groups:fill_forecast": "evidence",
    "diagnosis.analyses.time:time_parts": "evidence",
    "diagnosis.analyses.time:slowdown_parts": "evidence onset last",
    "diagnosis.analyses.gradient:suggested_clip": "evidence before model",
}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=pytest.mark.slow if kind == "json_keys" else ()) for kind in LISTERS],
)
def test_released_names_exist(kind):
    expected = {name for name in RELEASED_NAMES[kind] if name.split()[0] not in REMOVED_COMMANDS}
    assert expected and expected - set(LISTERS[kind]()) == set()


@pytest.mark.parametrize("name", PYTHON_PARAMETERS)
def test_python_name_keeps_its_parameters(name):
    value, expected = pkgutil.resolve_name(name), PYTHON_PARAMETERS[name].split()
    actual = inspect.signature(value).parameters if expected else ()
    assert [parameter for parameter in actual if parameter in expected] == expected
