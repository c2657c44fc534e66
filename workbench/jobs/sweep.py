"""Expanding grids and seeds into jobs, all validated before any starts."""

import itertools
import json
import math
import re
from collections.abc import Sequence

from rollscope import InputError
from workbench.jobs.job_set import MAX_JOBS, Job, check_size
from workbench.jobs.launch_specs import LaunchTemplate
from workbench.jobs.secret_settings import reject_varying_secrets

_SEED_RANGE_PATTERN = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")


def parse_seeds(text: str) -> list[int]:
    """Parse a list of seeds and ranges, such as `0-9` or `1,4,7`."""
    seeds: list[int] = []
    for item in filter(None, re.split(r"[\s,]+", text)):
        match = _SEED_RANGE_PATTERN.fullmatch(item)
        seed_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(seed_range) <= MAX_JOBS:
            raise InputError(f"'{item}' is not a seed or a range of seeds. Write 0-9, or 1,4,7.")
        seeds += seed_range
    return list(dict.fromkeys(seeds))


def parse_axis(text: str) -> list[list[str]]:
    """`key=a,b` is two points. `k=1 j=2 | k=3` is two points of several settings each."""
    if "|" in text:
        return [point.split() for point in text.split("|")]
    key, equals, values = text.strip().partition("=")
    if not equals:
        raise InputError(f"'{text}' is not an axis. Write key=a,b or 'k=1 j=2 | k=3'.")
    return [[f"{key}={value.strip()}"] for value in re.split(r",(?![^\[]*\])", values)]


def expand_grid(
    template: LaunchTemplate, shared_overrides: Sequence[str], axes: Sequence[str], seeds: list[int]
) -> list[Job]:
    """Return the jobs in seed-major order, so that an interrupted sweep covers every point."""
    points = [parse_axis(axis) for axis in axes]
    check_size(math.prod(map(len, points)) * max(1, len(seeds)))
    grid = [list(itertools.chain(*point)) for point in itertools.product(*points)]
    reject_varying_secrets(itertools.chain(*grid))
    seen: dict[str, list[str]] = {}
    for point in grid:
        preview = template.validate_overrides(
            [*shared_overrides, *point, *(f"seed={seed}" for seed in seeds[:1])]
        )
        # Compare resolved configs, since 1e-4 equals 0.0001 and a later override replaces an
        # earlier one.
        first_point = seen.setdefault(json.dumps(preview.settings, sort_keys=True), point)
        if first_point is not point:
            raise InputError(
                f"'{' '.join(first_point)}' and '{' '.join(point)}' give the same "
                "config. Remove one."
            )
    return [
        Job(
            name=_build_job_name(number, [*point, *seed_overrides]),
            arguments=[*template.arguments, *shared_overrides, *point, *seed_overrides],
        )
        for seed_overrides in [[f"seed={seed}"] for seed in seeds] or [[]]
        for number, point in enumerate(grid, 1)
    ]


def list_sweep_code(template: LaunchTemplate, jobs: list[Job]) -> list[str]:
    prefix_length = len(template.arguments)
    points = {
        tuple(a for a in job.arguments[prefix_length:] if not a.startswith("seed=")) for job in jobs
    }
    return sorted({name for point in points for name in template.validate_overrides(point).code})


def _build_job_name(number: int, settings: list[str]) -> str:
    labels = [
        f"{k.rpartition('.')[2]}={v.rpartition('/')[2][-24:]}"
        for k, _, v in (s.partition("=") for s in settings)
    ]
    selected_labels = labels if len(labels) <= 4 else [*labels[:3], labels[-1]]
    return re.sub(r"[^\w.+=,-]+", "-", ",".join([str(number), *selected_labels]), flags=re.ASCII)
