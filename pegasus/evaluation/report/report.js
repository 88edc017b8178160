// Sorts, filters and pages each table of examples. Without it they all show, in the first order.
const PAGE = 50;
const ORDERS = {
  worst: (row) => +row.dataset.rank,
  best: (row) => -row.dataset.rank,
  behind: (row) => +row.dataset.margin,
  ahead: (row) => -row.dataset.margin,
  unfaithful: (row) => +row.dataset.support,
  number: (row) => +row.dataset.number,
};

for (const section of document.querySelectorAll("section")) {
  const part = (selector) => section.querySelector(selector);
  const rows = [...part("tbody").rows];
  let limit = PAGE;

  const show = () => {
    const key = ORDERS[part("[name=order]").value];
    const mark = part("[name=mark]").value;
    const wanted = part("[name=find]").value.toLowerCase();
    const holds = (text) => text.textContent.toLowerCase().includes(wanted);
    const chosen = rows
      .filter((row) => !mark || row.querySelector(`.${mark}`))
      .filter((row) => [...row.querySelectorAll(".text")].some(holds))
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
