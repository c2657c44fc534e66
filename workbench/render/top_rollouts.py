"""A finding's example rollouts, as the tokens around each."""

from diagnosis.findings import Finding, Suspect
from store.read import queries
from workbench.render import heatmap
from workbench.render.markup import Node, build_download_button, tag, with_link

_TOKENS_AROUND = 12
_RULE_METRICS = {
    "negative-kl": "kl",
    "kl-runaway": "kl",
    "sampler-mismatch": "gap",
    "starvation": "logp",
}


def build_examples_table(
    finding: Finding, details: list[queries.RolloutDetail | None], run_key: str | None = None
) -> Node:
    """Return the table of examples. With `run_key`, each row links to its token."""
    metric_name = _RULE_METRICS.get(finding.rule, "advantage")
    tokens = (token for detail in details if detail for token in detail.tokens)
    scale = heatmap.fit_scale(heatmap.TOKEN_METRICS[metric_name], tokens)
    view = {"colour": metric_name, "order": "kl-low" if finding.rule == "negative-kl" else None}
    view["finding"] = finding.rule
    rows = []
    for example, detail in zip(finding.suspects, details, strict=True):
        row = _build_example_row(example, detail, scale)
        location = {
            "step": example.step,
            "rollout": example.rollout_id,
            "position": example.position,
        }
        rows.append(
            with_link(row, "trajectories", run=run_key, **location, **view) if run_key else row
        )
    legend = heatmap.build_legend(scale) if finding.suspects[0].text is None else None
    title = tag(".line", tag("b", "Example rollouts"), legend, build_download_button())
    return tag("", title, tag("table.suspects", tag("tbody", rows)))


def build_response_table(examples: list[Suspect], run_key: str) -> Node:
    """Return a table of response texts, each linked to its rollout."""
    rows = (
        with_link(
            _build_example_row(example),
            "trajectories",
            run=run_key,
            step=example.step,
            rollout=example.rollout_id,
        )
        for example in examples
    )
    return tag("table.suspects", tag("tbody", list(rows)))


def _build_example_row(
    example: Suspect,
    detail: queries.RolloutDetail | None = None,
    scale: heatmap.ColorScale | None = None,
) -> Node:
    text = None
    if example.text is not None:
        reference = tag("p.muted", f"Reference: {example.answer}") if example.answer else None
        text = tag("", tag(".text", heatmap.show_whitespace(example.text) or "(empty)"), reference)
    elif detail and scale:
        first = max(0, (example.position or 0) - _TOKENS_AROUND)
        window = detail.tokens[first : first + 2 * _TOKENS_AROUND]
        text = tag(
            ".text",
            tag("span.prompt", "…" if first else (detail.rollout["prompt"] or "")[-80:]),
            [
                heatmap.build_token_node(t, scale, t["position"] == example.position, brief=True)
                for t in window
            ],
            None
            if detail.tokens
            else heatmap.show_whitespace((detail.rollout["response"] or "")[:200]),
            "…" if first + len(window) < len(detail.tokens) else None,
            tag("p.muted", detail.caveat) if detail.caveat and window else None,
        )
    location = tag("span.link", f"Step {example.step}, rollout {example.rollout_id}")
    return tag("tr", tag("td", tag(".line", location, tag("span.muted", example.why)), text))
