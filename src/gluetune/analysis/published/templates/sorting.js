for (const button of document.querySelectorAll("thead button")) {
  const header = button.closest("th");
  const body = header.closest("table").tBodies[0];
  const numeric = header.classList.contains("n");
  const keyOf = (row) => row.cells[header.cellIndex].dataset.key;
  const order = (a, b) => (numeric ? a - b : a.localeCompare(b, "en", { numeric: true }));
  button.addEventListener("click", () => {
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const rows = [...body.rows];
    // Empty cells go last in either direction.
    const filled = rows.filter(keyOf).sort((a, b) => sign * order(keyOf(a), keyOf(b)));
    body.append(...filled, ...rows.filter((row) => !keyOf(row)));
  });
}
