// Reports a click anywhere in a plot as its x. Streamlit's own selection needs a hovered marker,
// and belongs to one drawing of the chart, so a live curve would lose clicks.
const SLOP_PIXELS = 4;

export default function ({ parentElement, data, setTriggerValue }) {
  parentElement.listeners?.abort();
  const listeners = (parentElement.listeners = new AbortController());
  const options = { capture: true, signal: listeners.signal };
  const prefix = `st-key-${data.prefix}`;
  let press = null;

  function down(event) {
    press = null;
    const area = event.target.closest?.(".nsewdrag");
    const chart = area?.closest(`[class*="${prefix}"]`);
    if (!chart || event.button !== 0) return;
    const [low, high] = area.closest(".js-plotly-plot").layout.xaxis.range;
    const box = area.getBoundingClientRect();
    const name = [...chart.classList].find((name) => name.startsWith(prefix)).slice(prefix.length);
    press = { event, name, x: low + ((high - low) * (event.clientX - box.left)) / box.width };
  }

  function up({ clientX, clientY }) {
    if (!press) return;
    const { event, name, x } = press;
    press = null;
    const dragged = Math.hypot(clientX - event.clientX, clientY - event.clientY) > SLOP_PIXELS;
    if (!dragged) setTriggerValue("click", { name, x });
  }

  window.addEventListener("pointerdown", down, options);
  window.addEventListener("pointerup", up, options);
  return () => listeners.abort();
}
