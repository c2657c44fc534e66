"""Opens pages without a browser, and reads their output."""

import html
import json
import re

from streamlit.testing.v1 import AppTest

from workbench.render.markup import Node, to_html
from workbench.server.launcher import APP
from workbench.ui.query_params import get_page_file

PAGES = ("runs", "overview", "trajectories", "timing", "diagnosis", "replay", "launch", "sql")
OTHER_PAGES = ("behaviour", "rescore", "experiments", "compare", "importing", "slices", "prompts")


def visit_page(page, **params):
    app = AppTest.from_file(APP, default_timeout=120)
    if get_page_file(page).stem != page:
        app.run()  # Before its first run, AppTest takes the file name as the URL path.
    app.switch_page(str(get_page_file(page)))
    app.query_params.update({name: str(value) for name, value in params.items()})
    app.run()
    assert not app.exception, app.exception[0].stack_trace
    return app


def _build_node(tree):
    return (
        tree if isinstance(tree, str) else Node(tree[0], tree[1], list(map(_build_node, tree[2])))
    )


def get_markup(app):
    trees = [
        json.loads(element.proto.json).get("tree", "") for element in app.get("bidi_component")
    ]
    fragments = [element.proto.body for element in app.get("html")] + [
        to_html(_build_node(t)) for t in trees
    ]
    return "\n".join(element for element in fragments if not element.startswith("<style"))


def get_text(app):
    return re.sub(" +", " ", html.unescape(re.sub("<[^>]*>", " ", get_markup(app))))


def get_link_targets(app, page):
    """Return the parameters of each link to `page`. None means the current page."""
    links = [json.loads(html.unescape(go)) for go in re.findall('data-go="(.*?)"', get_markup(app))]
    return [target["params"] for target in links if target["page"] == page]


def get_figures(app):
    return [json.loads(chart.proto.spec) for chart in app.get("plotly_chart")]
