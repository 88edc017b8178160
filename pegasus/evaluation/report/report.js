// Sorts, filters and pages each table of examples. Without it they all show, in the first order.
const PAGE = 50;
const ORDERS = {
  worst: (row) => +row.dataset.rank,
  best: (row) => -row.dataset.rank,
  behind: (row) => +row.dataset.margin,
  ahead: (row) => -row.dataset.margin,
  loops: (row) => -row.dataset.loops,
  capped: (row) => -row.dataset.capped,
  number: (row) => +row.dataset.number,
};

for (const section of document.querySelectorAll("section")) {
  const part = (selector) => section.querySelector(selector);
  const rows = [...part("tbody").rows];
  let limit = PAGE;

  const show = () => {
    // An order that is a number goes by that one of the row's scores.
    const order = part("[name=order]").value;
    const key = ORDERS[order] ?? ((row) => +row.dataset.merits.split(" ")[order]);
    const mark = part("[name=mark]").value;
    const wanted = part("[name=find]").value.toLowerCase();
    const holds = (text) => text.textContent.toLowerCase().includes(wanted);
    const chosen = rows
      .filter((row) => !mark || row.querySelector(`.${mark}`))
      .filter((row) => [...row.querySelectorAll(".text, .label")].some(holds))
      .sort((a, b) => key(a) - key(b));
    part("tbody").replaceChildren(...chosen.slice(0, limit));
    part("output").value = `${Math.min(limit, chosen.length)} of ${chosen.length} shown`;
    part("button").hidden = chosen.length <= limit;
  };

  part(".controls").addEventListener("input", () => {
    limit = PAGE;
    show();
  });
  part("button").addEventListener("click", () => {
    limit *= 2;
    show();
  });
  show();
}
