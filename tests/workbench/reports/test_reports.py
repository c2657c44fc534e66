import re

import pytest

from diagnosis import diagnose
from store import Run
from store.read import queries
from workbench.render import charts
from workbench.reports import html_report, markdown_report
from workbench.server.workspace import SAMPLES


@pytest.fixture(scope="module")
def run():
    return Run(SAMPLES / "starvation")


def test_report_has_no_repetition_and_shades_by_severity(run):
    result, html = diagnose(run), html_report.render_html(run, [])
    visible_html = re.sub("<details>.*</details>", "", html.split("</head>")[1], flags=re.S)

    assert (
        "The run finished at step 36.<" in visible_html and visible_html.count(result.headline) == 1
    )
    shades = {
        charts.get_severity_color(finding.severity)
        for finding in result.problems
        if finding.signals
    }
    assert (
        set(re.findall('<rect[^>]*fill="(.*?)"', visible_html))
        == shades
        != {charts.get_severity_color("critical")}
    )


def test_its_markdown_has_settings_as_code(run):
    text = markdown_report.render_markdown(
        run.info(), queries.read_overview(run), diagnose(run), []
    )

    assert "`batch.group_size=" in text and "\\_" not in text


def test_text_cannot_leave_its_code_span():
    assert markdown_report._format_code("a=``<b>") == "``` a=``<b> ```"
    assert (
        markdown_report._escape_markdown("set kl.coef=0.1. <b>`x_y")
        == "set `kl.coef=0.1`. \\<b\\>\\``x_y`"
    )
