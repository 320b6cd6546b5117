// A click on a heading sorts its table: numbers falling and names rising, then the other way.
const names = new Intl.Collator("en", { numeric: true });

function valueOf(cell, numeric) {
  if (!numeric) return cell.textContent;
  const value = cell.dataset.value;
  return value === undefined ? null : value === "inf" ? Infinity : Number(value);
}

function sortBy(heading) {
  const numeric = heading.classList.contains("number");
  const before = heading.getAttribute("aria-sort");
  const rising = before === null ? !numeric : before === "descending";
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", rising ? "ascending" : "descending");

  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].map((row) => [valueOf(row.cells[heading.cellIndex], numeric), row]);
  rows.sort(([a], [b]) => {
    // Cells without a number come last either way.
    if (a === null || b === null) return (a === null) - (b === null);
    const order = numeric ? (a > b) - (a < b) : names.compare(a, b);
    return rising ? order : -order;
  });
  body.append(...rows.map(([, row]) => row));
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
