// Why tokens were recomputed, and what would fix it. The status page and the report share this.

const AGES = { "10s": "under 10 s", "1m": "10 to 60 s", "10m": "1 to 10 min", "1h": "10 to 60 min", older: "over 1 h" };
const MIN_ANALYZED = 0.9;

const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 }).format;
const points = (share) => `${share < 0 ? "−" : "+"}${Math.abs(100 * share).toFixed(1)}`;
const gpuTime = (seconds) => (seconds < 10 ? `${seconds.toFixed(2)} s` : duration(seconds));
const owner = ({ model, tenant }) => [tenant && `tenant ${tenant}`, model].filter(Boolean).join(" · ");

function adviceCard(one) {
  const saving = `Saves ${compact(one.tokens)} tokens and ${gpuTime(one.gpu_seconds)} of GPU time`;
  return element(
    "li",
    one.cause,
    element("p", "gain", span("figure", points(one.hit_rate_gain)), span("note", "points of hit rate")),
    element("h3", "", one.title),
    element("code", "", one.change),
    element("p", "", one.detail),
    element("p", "note", [saving, owner(one)].filter(Boolean).join(" · ")),
  );
}

function drawAdvice(report) {
  const unknown = report.causes.find((one) => one.cause === "unknown").tokens;
  const why = !report.prompt_tokens
    ? "No request yet."
    : 2 * unknown > report.recomputed_tokens
      ? "Nothing was found, but most misses have no known cause."
      : "Nothing was found that would save much.";
  const cards = report.advice.map(adviceCard);
  byId("advice").replaceChildren(...(cards.length ? cards : [element("li", "none faint", why)]));
}

function drawCauses({ causes, evicted_ago, recomputed_tokens, prompt_tokens }) {
  const share = (one) => ratio(one.tokens, recomputed_tokens) ?? 0;
  const columns = [
    { title: "Cause", cell: (one) => Object.assign(span("", one.meaning), { title: one.cause }) },
    { title: "Share", classes: "wide share", cell: (one) => meter(share(one), one.cause, percent(share(one), 1)) },
    { title: "Tokens", classes: "number", cell: (one) => count(one.tokens) },
    { title: "GPU time", help: "An estimate.", classes: "number", cell: (one) => gpuTime(one.gpu_seconds) },
  ];
  fillTable(byId("causes"), columns, causes, "", (one) => (one.tokens ? "" : "faint"));
  byId("recomputed").textContent = `${count(recomputed_tokens)} of ${count(prompt_tokens)}`;
  const ages = Object.entries(evicted_ago).filter(([, tokens]) => tokens > 0);
  const all = ages.reduce((sum, [, tokens]) => sum + tokens, 0);
  const shares = ages.map(([age, tokens]) => span("", element("b", "", percent(tokens / all)), ` ${AGES[age]}`));
  byId("evicted").replaceChildren(...(all ? [span("", "Evicted how long ago:"), ...shares] : []));
}

/** The columns that name a row, but for one that would be empty. */
function ownerColumns(rows) {
  const columns = { model: "Model", tenant: "Tenant" };
  return Object.entries(columns)
    .filter(([key]) => rows.some((row) => row[key]))
    .map(([key, title]) => ({ title, cell: (row) => name(row[key]) }));
}

function drawChanges({ prompt_changes, prompt_tokens }) {
  byId("breaking").hidden = !prompt_changes.length;
  const columns = [
    ...ownerColumns(prompt_changes),
    { title: "What changes", classes: "wide", cell: (one) => name(one.field) },
    { title: "Near token", classes: "number", cell: (one) => count(one.token) },
    { title: "Tokens lost", classes: "number", cell: (one) => count(one.tokens) },
    { title: "Of all prompts", classes: "number", cell: (one) => percent(one.tokens / prompt_tokens, 1) },
    { title: "GPU time", classes: "number", cell: (one) => gpuTime(one.gpu_seconds) },
  ];
  fillTable(byId("changes"), columns, prompt_changes, "");
}

function drawTenants({ by_tenant, causes }) {
  byId("accounts").hidden = by_tenant.length < 2 && !by_tenant[0]?.tenant;
  const cost = ({ tokens, gpu_seconds }) =>
    tokens ? span("", compact(tokens), span("faint", ` ${gpuTime(gpu_seconds)}`)) : span("faint", NOTHING);
  const missed = (row) => Object.values(row.causes).reduce((sum, one) => sum + one.tokens, 0);
  const columns = [
    ...ownerColumns(by_tenant),
    { title: "Prompts", classes: "number", cell: (row) => compact(row.prompt_tokens) },
    { title: "Hit rate", classes: "number", cell: (row) => percent(Math.max(0, 1 - missed(row) / row.prompt_tokens)) },
    ...causes.map(({ cause, meaning }) => ({
      title: span(`state ${cause}`, span("faint", words(cause))),
      help: meaning,
      classes: "number",
      cell: (row) => cost(row.causes[cause]),
    })),
  ];
  fillTable(byId("tenants"), columns, by_tenant, "");
}

function drawInsight(report, period) {
  const share = percent(report.analyzed_share);
  const caveat = `; the router had time to analyze only ${share} of it, so savings are understated`;
  byId("window").textContent = period + (report.analyzed_share < MIN_ANALYZED ? caveat : "");
  drawAdvice(report);
  drawCauses(report);
  drawCurves(report);
  drawChanges(report);
  drawTenants(report);
}
