// Saves the table beside a clicked `.save` button as CSV, by the rules of formats.to_csv.
const FORMULA = /^([\t\r]|\s*[=+\-@])/;
const NUMERAL = /^[+-]?((\d[\d,]*\.?\d*|\.\d+)([eE][+-]?\d+)?%?|inf)$/;

function field(cell) {
  const shown = cell.matches(".text")
    ? cell.textContent
    : cell.innerText.replace(/\s+/g, " ").trim();
  let text = cell.dataset.value ?? shown;
  if (text === "–") text = "";
  if (FORMULA.test(text) && !NUMERAL.test(text)) text = `'${text}`;
  return `"${text.replaceAll('"', '""')}"` + ",".repeat(cell.colSpan - 1);
}

function save(event) {
  const holder = event.target.closest?.(".rs .save")?.closest("table, :has(table)");
  if (!holder) return;
  event.stopPropagation();
  const table = holder.matches("table") ? holder : holder.querySelector("table");
  const lines = [...table.rows].map((row) => [...row.cells].map(field).join(",") + "\r\n");
  const anchor = document.createElement("a");
  anchor.href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  anchor.download = `${location.pathname.split("/").pop() || "runs"}.csv`;
  anchor.click();
  setTimeout(() => URL.revokeObjectURL(anchor.href), 60_000);
}

export default function () {
  if (window.savesTables) return;
  window.savesTables = true;
  window.addEventListener("click", save, { capture: true });
}
