"""An HTML tree whose strings are always escaped, so that data cannot become markup."""

import html
import json
from typing import Any, NamedTuple


class Node(NamedTuple):
    name: str
    attributes: dict[str, str]
    children: "list[Node | str]"


type Child = Node | str | list[Any] | None


def tag(spec: str, *children: Child, **attributes: Any) -> Node:
    """Create an element. `spec` is its name and classes, such as `span.pill.good`.

    None children and attributes are omitted.
    """
    name, *classes = spec.split(".")
    html_attributes = {
        key.replace("_", "-"): str(value) for key, value in attributes.items() if value is not None
    }
    if any(classes):
        html_attributes["class"] = " ".join(filter(None, classes))
    return Node(name or "div", html_attributes, _flatten_children(list(children)))


def with_link(node: Node, page: str | None = None, **params: Any) -> Node:
    """Make a click on `node` open `page`, or update the current URL if `page` is None."""
    target = json.dumps({"page": page, "params": params})
    return node._replace(attributes={"tabindex": "0", **node.attributes, "data-go": target})


def build_download_button() -> Node:
    """Return a button that downloads the adjacent table. Its label is in the style sheet."""
    return tag("button.save", type="button", title="Download as CSV", aria_label="Download as CSV")


def to_html(node: Node | str) -> str:
    if isinstance(node, str):
        return html.escape(node)
    attributes = "".join(f' {k}="{html.escape(v)}"' for k, v in node.attributes.items())
    return f"<{node.name}{attributes}>{''.join(map(to_html, node.children))}</{node.name}>"


def _flatten_children(children: list[Any]) -> list[Node | str]:
    flat: list[Node | str] = []
    for child in children:
        if isinstance(child, list):
            flat += _flatten_children(child)
        elif child is not None:
            flat.append(child)
    return flat
