// Every string reaches the page through `element` or `textContent`, and so as text.

const NOTHING = "–";
const UNKNOWN = "unknown";
const SVG = "http://www.w3.org/2000/svg";
const byId = (id) => document.getElementById(id);

function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  if (classes) made.className = classes;
  made.append(...children);
  return made;
}

const span = (classes, ...children) => element("span", classes, ...children);

function name(text) {
  return Object.assign(span("name", text), { title: text });
}

function meter(share, color, label) {
  const filled = span(color);
  filled.style.width = `${100 * Math.min(1, share ?? 0)}%`;
  return span("", span("meter", filled), label);
}

function line(classes, steps) {
  const path = document.createElementNS(SVG, "path");
  path.setAttribute("class", classes);
  path.setAttribute("d", steps);
  return path;
}

/** A column is `{ title, cell, classes, help }`, where `cell` makes a row's content. */
function fillTable(table, columns, rows, ifEmpty, rowClasses = () => "") {
  const titles = columns.map(({ title, classes, help }) =>
    Object.assign(element("th", classes, title), help && { title: help }),
  );
  const lines = rows.map((row) =>
    element("tr", rowClasses(row), ...columns.map((one) => element("td", one.classes, one.cell(row)))),
  );
  if (!lines.length) {
    const cell = Object.assign(element("td", "faint", ifEmpty), { colSpan: columns.length });
    lines.push(element("tr", "", cell));
  }
  table.replaceChildren(element("thead", "", element("tr", "", ...titles)), element("tbody", "", ...lines));
  return table;
}

const ratio = (part, whole) => (whole > 0 ? part / whole : null);
const count = (number) => number?.toLocaleString("en-US") ?? NOTHING;
const words = (identifier) => identifier.replaceAll("_", " ");

function percent(share, digits = 0) {
  if (share === null) return UNKNOWN;
  // One miss in thousands must not read as 100%.
  const ceiling = share < 1 ? 100 - 10 ** -digits : Infinity;
  return `${Math.min(100 * share, ceiling).toFixed(digits)}%`;
}

function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

/** Names the rank only where a server has several. */
function placeName(row, rows) {
  const hasSiblings = rows.some((other) => other !== row && other.url === row.url);
  return hasSiblings ? `${row.url} rank ${row.rank}` : row.url;
}
