// The hit rate against the size of the cache, with today's fleet and the forecasts marked.

const MAX_TICKS = 6;

function placed(node, left, top) {
  node.style.left = `${left}%`;
  if (top !== undefined) node.style.top = `${top}%`;
  return node;
}

function ticksBetween(least, most) {
  const decades = Array.from({ length: 13 }, (_, power) => 10 ** power);
  const within = (steps) =>
    decades.flatMap((decade) => steps.map((step) => step * decade)).filter((one) => one >= least && one <= most);
  return [[1, 2, 5], [1, 3]].map(within).find((ticks) => ticks.length <= MAX_TICKS) ?? within([1]);
}

function curveFigure(cache, isNamed) {
  const curve = cache.hit_rate_by_cache_size;
  const [least, most] = [curve[0].tokens, curve.at(-1).tokens];
  const x = (tokens) => (100 * Math.log(tokens / least)) / Math.log(most / least);
  const y = (rate) => 100 - 100 * rate;
  const today = cache.cache_tokens ? [{ tokens: cache.cache_tokens, hit_rate: cache.hit_rate, label: "today" }] : [];
  const marks = [...today, ...cache.forecasts];
  // Changes that give one size share a dot.
  const sizes = [...new Set(marks.map((one) => one.tokens))];
  const dot = (one) => span(one.change ? "dot predicted" : "dot actual", span("", "ABCD"[sizes.indexOf(one.tokens)]));

  const ticks = ticksBetween(least, most);
  const steps = `M${curve.map((one) => `${x(one.tokens)} ${y(one.hit_rate)}`).join("L")}`;
  const chart = document.createElementNS(SVG, "svg");
  const about = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": "Hit rate by cache size" };
  for (const [key, value] of Object.entries(about)) chart.setAttribute(key, value);
  const grid = `M0 0h100M0 50h100M0 100h100${ticks.map((one) => `M${x(one)} 0v100`).join("")}`;
  chart.append(line("grid", grid), line("area", `${steps}V100H0z`), line("rate", steps));
  const dots = sizes.map((size) => marks.find((one) => one.tokens === size));
  const plot = element(
    "div",
    "plot",
    element("div", "scale", ...["100%", "50%", "0%"].map((text) => span("", text))),
    element("div", "canvas", chart, ...dots.map((one) => placed(dot(one), x(one.tokens), y(one.hit_rate)))),
    element("div", "ticks", ...ticks.map((one) => placed(span("", compact(one)), x(one)))),
  );
  const entries = marks.map((one) => {
    const gain = span("faint", one.change ? ` ${points(one.hit_rate - cache.hit_rate)}` : "");
    const entry = element("li", "", dot(one), `${one.label} `, element("b", "", percent(one.hit_rate, 1)), gain);
    return Object.assign(entry, { title: `${count(one.tokens)} tokens` });
  });
  if (!marks.length) entries.push(element("li", "faint", "Its engines do not tell the size of their caches."));
  const caption = isNamed ? [element("figcaption", "", name(cache.model))] : [];
  return element("figure", "curve", ...caption, plot, element("ul", "marks", ...entries));
}

function drawCurves({ caches, prompt_tokens }) {
  const figures = caches.map((one) => curveFigure(one, caches.length > 1));
  const why = prompt_tokens ? "The curve is of all tenants together, so a tenant's key hides it." : "No request yet.";
  byId("curves").replaceChildren(...(figures.length ? figures : [element("p", "faint", why)]));
}
