// Draws a tree from markup.py. Strings become text nodes, so data is never parsed as HTML.
const SVG = new Set(["svg", "polyline"]);

function build(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const [name, attributes, children] = node;
  const element = SVG.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  for (const child of children) element.appendChild(build(child));
  return element;
}

// A block of heatmap.build_lazy_block, as the elements that heatmap.build_token_node would have made.
function fill(block) {
  const [measure, kinds, colors, cells] = JSON.parse(block.dataset.tokens);
  const tokens = cells.map(([text, kind, color, value, position]) => {
    const [classes, role] = kinds[kind];
    const attributes = {
      class: `token ${classes}`,
      title: `${measure} ${value} · position ${position} · ${role}`,
      "data-go": JSON.stringify({ page: null, params: { position } }),
    };
    if (colors[color]) attributes.style = `background-color: ${colors[color]}`;
    return build(["span", attributes, [text]]);
  });
  block.replaceChildren(...tokens);
}

// Blocks far from the view go back to plain text, which keeps their height and can be searched.
function fillNearView(root) {
  root.watcher?.disconnect();
  const update = ({ target, isIntersecting, boundingClientRect }) => {
    if (isIntersecting && !target.plain) {
      target.plain = target.textContent;
      target.style.minHeight = "";
      fill(target);
    } else if (!isIntersecting && target.plain) {
      target.style.minHeight = `${boundingClientRect.height}px`;
      target.textContent = target.plain;
      target.plain = null;
    }
  };
  root.watcher = new IntersectionObserver((seen) => seen.forEach(update), {
    root,
    rootMargin: "600px 0px",
  });
  for (const block of root.querySelectorAll(".lazy")) root.watcher.observe(block);
}

// scrollIntoView would move the whole page as well.
function reveal(root) {
  const selected = root.querySelector(".selected");
  if (!selected) return;
  const box = root.getBoundingClientRect();
  const item = selected.getBoundingClientRect();
  if (root.clickedAt !== undefined && root.querySelector(".lazy")) {
    root.scrollTop += item.top - box.top - root.clickedAt; // Redrawing changed the heights above.
  } else if (item.top < box.top + 30 || item.bottom > box.bottom) {
    root.scrollTop += item.top - box.top - box.height / 3;
  }
}

export default function ({ parentElement, data, setTriggerValue }) {
  let root = parentElement.querySelector(".rs");
  if (!root) {
    root = parentElement.appendChild(document.createElement("div"));
    root.className = "rs scrolls";
  }
  const drawn = JSON.stringify(data);
  if (root.drawn !== drawn) {
    root.drawn = drawn;
    root.style.maxHeight = data.height ?? "";
    const open = [...root.querySelectorAll("details")].map((fold) => fold.open);
    root.replaceChildren(build(data.tree));
    root.querySelectorAll("details").forEach((fold, index) => (fold.open ||= open[index]));
    reveal(root);
    root.clickedAt = undefined;
    fillNearView(root);
  }
  const go = (event) => {
    const target = event.target.closest("[data-go]");
    if (!target) return;
    root.clickedAt = target.getBoundingClientRect().top - root.getBoundingClientRect().top;
    setTriggerValue("go", target.dataset.go);
  };
  root.onclick = (event) => {
    const selection = window.getSelection();
    const selectingText = !selection.isCollapsed && root.contains(selection.anchorNode);
    if (!selectingText) go(event);
  };
  root.onkeydown = (event) => event.key === "Enter" && go(event);
}
