"""Runs that hold only signals, like an external trainer's log."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd

from diagnosis import diagnose
from store import Run


class SignalRun(Run):
    """An empty store with these signals. Creating a store for each would take most of the time."""

    def __init__(self, path, config=None, steps=None, **series):
        super().__init__(path)
        self._config = config or {}
        self._series = {
            name.replace("__", "/"): pd.Series(values, steps or range(1, len(values) + 1), float)
            for name, values in series.items()
        }

    def signals(self):
        return self._series

    def info(self):
        return replace(super().info(), config=self._config)


def make_curve(*stages, noise=0.03, seed=0):
    """Stages are (steps, level), or (steps, from, to). The noise is relative."""
    values = np.concatenate([np.linspace(stage[1], stage[-1], stage[0]) for stage in stages])
    return values * (1 + noise * np.random.default_rng(seed).standard_normal(len(values)))


def get_finding(run, rule):
    return next((candidate for candidate in diagnose(run).findings if candidate.rule == rule), None)


def format_overrides(remedy):
    return " ".join(f"{key}={json.dumps(value)}" for key, value in remedy.overrides.items())
