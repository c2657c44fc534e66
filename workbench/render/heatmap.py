"""Tokens colored by a per-token metric."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rollscope.records import OBSERVATION, PADDING
from rollscope_core.formatting import printable
from store.read.queries import Row
from workbench.render.formats import format_number
from workbench.render.markup import Node, tag


class TokenMetric(NamedTuple):
    title: str
    column: str
    sign: int
    """1 or -1 where all values have that sign, and 0 where both occur."""
    description: str = ""

    def get_value(self, token: Row) -> float | None:
        if self.column == "sampler_gap":
            sampler, policy = token["logp_sampler"], token["logp_old"]
            return None if sampler is None or policy is None else sampler - policy
        if self.column == "logp_old" and token["logp_old"] is None:
            return token["logp_sampler"]  # Dropped and validation rollouts have only this.
        return token[self.column]


TOKEN_METRICS = {
    "kl": TokenMetric(
        "KL",
        "kl",
        0,
        "logp_old - logp_ref, in nats. Positive where the policy assigns more probability "
        "than the reference.",
    ),
    "advantage": TokenMetric(
        "Advantage", "advantage", 0, "The update raises the probability of tokens above 0."
    ),
    "logp": TokenMetric(
        "Log-prob",
        "logp_old",
        -1,
        "Log-probability under the policy. A stronger color is less likely.",
    ),
    "entropy": TokenMetric(
        "Entropy", "entropy", 1, "Entropy of the policy's next-token distribution, in nats."
    ),
    "value": TokenMetric(
        "Value", "value", 0, "The critic's estimate of the return before this token."
    ),
    "gap": TokenMetric(
        "Mismatch",
        "sampler_gap",
        0,
        "Training-inference mismatch: logp_sampler - logp_old. 0 where the inference engine "
        "and the trainer agree.",
    ),
}
_ROUNDING = 1e-3
# Blue and orange are colorblind-safe. They are translucent, to suit any theme.
_NEGATIVE, _POSITIVE, _ONE_SIDED = "43 131 240", "238 122 16", "150 100 240"
_MAX_OPACITY = 0.72


@dataclass(frozen=True)
class ColorScale:
    metric: TokenMetric
    limit: float | None
    """The magnitude at which the color saturates. None if no token has this metric."""

    def get_color(self, value: float) -> str:
        rgb = _ONE_SIDED if self.metric.sign else _NEGATIVE if value < 0 else _POSITIVE
        strength = min(abs(value) / (self.limit or 1), 1) ** 0.8
        return f"rgb({rgb} / {_MAX_OPACITY * strength:.2f})"


def fit_scale(metric: TokenMetric, tokens: Iterable[Row]) -> ColorScale:
    """Return a scale that saturates at the 98th percentile, so that outliers do not dominate."""
    values = (metric.get_value(token) for token in tokens)
    magnitudes = [abs(value) for value in values if value is not None and math.isfinite(value)]
    if not magnitudes:
        return ColorScale(metric, None)
    limit = float(np.quantile(magnitudes, 0.98)) or max(magnitudes) or 1.0
    # Without a floor, rounding errors would look like a mismatch.
    return ColorScale(metric, max(limit, _ROUNDING) if metric.column == "sampler_gap" else limit)


def show_whitespace(text: str | None) -> str:
    return printable(text or "").replace("\n", "↵").replace("\t", "⇥") or "∅"


def build_token_node(
    token: Row, scale: ColorScale, selected: bool = False, brief: bool = False
) -> Node:
    """Return the element for `token`. `brief` abbreviates padding tokens."""
    value = scale.metric.get_value(token)
    color = _get_token_color(value, scale)
    classes, role = _classify_token(token, value is not None and not color)
    return tag(
        ".".join(["span.token", *classes.split(), "selected" if selected else ""]),
        "pad" if brief and token["role"] == PADDING else show_whitespace(token["text"]),
        style=f"background-color: {color}" if color else None,
        title=(
            f"{scale.metric.title} {format_number(value)} · position {token['position']} · {role}"
        ),
        tabindex=-1,
    )


def build_lazy_block(tokens: list[Row], scale: ColorScale) -> Node:
    """Return plain text that `clickable.js` expands to tokens near the viewport."""
    kinds: dict[tuple[str, str], int] = {}
    colors: dict[str | None, int] = {}
    cells = []
    for token in tokens:
        value = scale.metric.get_value(token)
        color = _get_token_color(value, scale)
        kind = kinds.setdefault(_classify_token(token, value is not None and not color), len(kinds))
        color_index = colors.setdefault(color, len(colors))
        cells.append(
            (
                show_whitespace(token["text"]),
                kind,
                color_index,
                format_number(value),
                token["position"],
            )
        )
    packed = [scale.metric.title, list(kinds), list(colors), cells]
    text = "".join(cell[0] for cell in cells).replace("↵", "↵\n")
    return tag(".block.lazy", text, data_tokens=json.dumps(packed, separators=(",", ":")))


def _get_token_color(value: float | None, scale: ColorScale) -> str | None:
    return scale.get_color(value) if value is not None and math.isfinite(value) else None


def _classify_token(token: Row, non_finite: bool) -> tuple[str, str]:
    ends_line = "\n" in (token["text"] or "")
    stop = bool(token.get("stop"))
    classes, role_text = _build_token_style(
        token["role"], token["trained"], stop, non_finite, ends_line
    )
    return (
        (f"{classes} found", f"{role_text}, matches")
        if token.get("found")
        else (classes, role_text)
    )


@lru_cache(maxsize=256)
def _build_token_style(
    role: str, trained: bool, stop: bool, non_finite: bool, ends_line: bool
) -> tuple[str, str]:
    """Return a token's CSS classes and the description of its role."""
    flags = {
        "inserted": role == PADDING,
        "observed": role == OBSERVATION,
        "stop": stop,
        "untrained": not trained and role != OBSERVATION,
        "non-finite": non_finite,
        "line-end": ends_line,
    }
    role_text = f"{role}, {'trained' if trained else 'not trained'}" + (
        ", stop token" if stop else ""
    )
    return " ".join(name for name, applies in flags.items() if applies), role_text


def build_observation_node(first: Row) -> Node:
    """Return one element that represents a whole observation in a list."""
    gold = tag("b.good.star", " " + "★" * min(first["gold"], 5)) if first["gold"] else None
    title = f"An observation of {first['span']:,} tokens, with {first['gold'] or 0} gold passages"
    return tag(
        "span.token.observed.whole", f"{first['span']:,} observation tokens", gold, title=title
    )


def build_legend(scale: ColorScale, observations: bool = False) -> Node:
    ramp = tag("span", f"{scale.metric.title} was not recorded")
    if scale.limit is not None:
        low = 0.0 if scale.metric.sign > 0 else -scale.limit
        high = 0.0 if scale.metric.sign < 0 else scale.limit
        stops = ", ".join(scale.get_color(float(value)) for value in np.linspace(low, high, 9))
        bar = tag("span.ramp", style=f"background: linear-gradient(90deg, {stops})")
        ramp = tag("span", f"{scale.metric.title}  ", format_number(low), bar, format_number(high))
    if description := scale.metric.description:
        ramp = [ramp, tag("span.explained", "?", aria_label=description, tabindex=0)]
    return tag(
        ".legend",
        ramp,
        tag(
            "span.key.observed",
            "observation",
            title="Environment or tool output. It has no log-probabilities.",
        )
        if observations
        else [
            tag("span.key.stop", "stop", title="The stop token that the policy generated."),
            tag(
                "span.key.inserted",
                "padding",
                title="Padding after the stop token. The policy did not generate it.",
            ),
        ],
        tag("span.key.untrained", "not trained", title="Masked out of the loss."),
        tag("span.key.non-finite", "NaN or inf"),
    )
