"""Grouping runs by experiment arm or by config, and naming the groups."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollscope import InputError
from rollscope_core.formatting import format_list
from workbench.analysis import comparison
from workbench.experiments import design as designs
from workbench.experiments.design import ExperimentDesign


@dataclass(frozen=True)
class RunGroup:
    label: str
    members: list[str]
    differences: dict[str, tuple[Any, Any]]
    """Settings that differ from the first group's, as (first group's value, this value)."""


@dataclass(frozen=True)
class ExperimentMembership:
    design: ExperimentDesign
    arms: dict[str, int]
    """The arm of each run in the experiment. The control is 0."""


def find_experiment(paths: Mapping[str, Path]) -> ExperimentMembership | None:
    """Return the experiment that these runs belong to, or None unless there is exactly one."""
    directories = {path.parent for path in paths.values() if (path.parent / designs.FILE).is_file()}
    if len(directories) != 1:
        return None
    directory = directories.pop()
    try:
        design = ExperimentDesign.load_json(directory / designs.FILE)
    except InputError:
        return None
    jobs = {
        directory / design.get_job_name(arm, seed): arm
        for arm in range(len(design.arms) + 1)
        for seed in design.seeds
    }
    return ExperimentMembership(
        design, {key: jobs[path] for key, path in paths.items() if path in jobs}
    )


def group_runs(
    properties: Mapping[str, Mapping[str, Any]], experiment: ExperimentMembership | None
) -> list[RunGroup]:
    """Return an experiment's control and arms in order, then the other runs by config."""
    labeled_groups: list[tuple[str, list[str]]] = []
    arms = experiment.arms if experiment else {}
    for number, overrides in enumerate([None, *experiment.design.arms] if experiment else []):
        if members := [key for key in properties if arms.get(key) == number]:
            label = (
                "control"
                if overrides is None
                else designs.format_overrides(overrides) or "no change"
            )
            labeled_groups.append((label, members))
    others = {key: run_properties for key, run_properties in properties.items() if key not in arms}
    for same_config in comparison.group_by_config(others).values():
        # Imported logs without a config are not seeds of one config.
        has_seeds = all("seed" in properties[key] for key in same_config)
        labeled_groups += [
            (_format_label(members), members)
            for members in ([same_config] if has_seeds else [[key] for key in same_config])
        ]
    first = properties[labeled_groups[0][1][0]]
    return [
        RunGroup(label, members, _diff_settings(first, properties[members[0]]))
        for label, members in labeled_groups
    ]


def _format_label(members: list[str]) -> str:
    return format_list(members, 1)


def _diff_settings(
    first: Mapping[str, Any], second: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    return {
        key: (first[key], second[key]) for key in comparison.find_differing_keys([first, second])
    }
