// Backends, render servers and recent decisions.

function serverState({ healthy, draining }) {
  if (draining) return span("state warn", "draining");
  return healthy ? span("state good", "up") : span("state bad", "down");
}

function cachedTokens({ events, blocks, block_size, capacity_blocks }) {
  const hasEvents = events === "live" || events === "replaying";
  if (!hasEvents && !blocks) return UNKNOWN;
  const tokens = (hasEvents ? "" : "~") + count(blocks * block_size);
  return capacity_blocks ? meter(blocks / capacity_blocks, "actual", tokens) : tokens;
}

const SOURCES_COLUMN = {
  title: "Sources",
  help: "The ranks that it is proven to pull KV from.",
  classes: "number",
  cell: (row) => count(row.pull_sources),
};

function drawBackends({ backends }, period) {
  const busiest = Math.max(8, ...backends.map((row) => row.in_flight));
  const hasRoles = backends.some((row) => row.role && row.role !== "combined");
  // A server that is down has only its last report.
  const ofEngine = (show) => (row) => (!row.healthy ? NOTHING : row.engine ? show(row.engine) : UNKNOWN);
  const columns = [
    { title: "Backend", cell: (row) => name(placeName(row, backends)) },
    ...(hasRoles ? [{ title: "Role", cell: (row) => row.role }] : []),
    { title: "State", cell: serverState },
    ...(backends.some((row) => row.pull_sources) ? [SOURCES_COLUMN] : []),
    {
      title: "Level",
      help: "Where its layouts come from, how its cache is known, and what checks the predictions. A note above names the flag that lifts each.",
      cell: (row) => Object.values(row.levels).map((level) => level ?? "…").join(" · "),
    },
    {
      title: "Events",
      help: "Without live KV events, its cache is estimated from routing history.",
      cell: (row) => span(row.events === "live" || row.role === "encode" ? "" : "warn", row.events),
    },
    {
      title: "In flight",
      help: "This router's open requests.",
      cell: (row) => meter(row.in_flight / busiest, "predicted", count(row.in_flight)),
    },
    {
      title: "Waiting",
      help: "Requests in the engine's own queue, from any router.",
      classes: "number",
      cell: ofEngine((engine) => count(engine.waiting)),
    },
    {
      title: "To prefill",
      help: "Uncached tokens of this router's requests that have no first token yet.",
      classes: "number",
      cell: (row) => count(row.queued_tokens),
    },
    {
      title: "KV in use",
      help: "The share of the cache that running requests occupy.",
      cell: ofEngine(({ kv_usage }) => meter(kv_usage, kv_usage > 0.9 ? "bad" : "predicted", percent(kv_usage))),
    },
    {
      title: "Cached tokens",
      help: "What the index credits it with. The bar is the share of its cache. ~ marks a guess from history.",
      cell: cachedTokens,
    },
    {
      title: "Served",
      help: "Requests in the period above, for all the ranks of a server.",
      classes: "number",
      cell: (row) => count(period.of(row.url).served.requests),
    },
    {
      title: "Hit rate",
      help: "In the period above, for all the ranks of a server. ~ marks a prediction.",
      classes: "number",
      cell: (row) => {
        const totals = period.of(row.url);
        if (!totals.served.requests) return NOTHING;
        const { actual, predicted } = hitRates(totals);
        return actual === null && predicted !== null ? `~${percent(predicted)}` : percent(actual);
      },
    },
  ];
  fillTable(byId("backends"), columns, backends, "None yet. Check the discovery settings.");
  const distinct = (values) => [...new Set(values.filter(Boolean))];
  const models = distinct(backends.flatMap((row) => row.models));
  const versions = distinct(backends.map((row) => row.version));
  const more = models.length > 4 ? ` and ${models.length - 4} more` : "";
  const about = [models.slice(0, 4).join(", ") + more, versions.length && `version ${versions.join(", ")}`];
  byId("models").textContent = about.filter(Boolean).join(" · ");
}

const RENDERER_COLUMNS = [
  { title: "Render server", cell: (row) => name(row.url) },
  { title: "State", cell: serverState },
  { title: "In flight", classes: "number", cell: (row) => count(row.in_flight) },
];

function drawRenderers({ renderers }) {
  if (renderers.length) fillTable(byId("renderers"), RENDERER_COLUMNS, renderers);
  else byId("renderers").replaceChildren();
}

function actualHit({ actual_tokens, predicted_tokens, basis }) {
  if (actual_tokens === null) return span("faint", UNKNOWN);
  const tokens = count(actual_tokens);
  if (actual_tokens === predicted_tokens) return span("good", `✓ ${tokens}`);
  // An estimate that differs is no fault.
  return basis === "exact" ? span("warn", `≠ ${tokens}`) : tokens;
}

const OUTCOME_TONES = { ok: "faint", aborted: "warn", client_error: "warn" };
const DECISION_COLUMNS = [
  { title: "Age", classes: "number", cell: (one) => span("faint", duration(one.age_s)) },
  { title: "Request", cell: (one) => Object.assign(name(one.request_id), { title: `${one.request_id} ${one.route}` }) },
  { title: "Went to", cell: (one) => name(one.backend) },
  { title: "Why", classes: "wide", cell: (one) => one.reason },
  {
    title: "Basis",
    help: "How sure the prediction was, and where the layout came from or why the render failed.",
    cell: (one) => span("", one.basis, span("faint", ` · ${words(one.layout)}`)),
  },
  { title: "Prompt", classes: "number", cell: (one) => count(one.prompt_tokens) },
  {
    title: "Predicted",
    classes: "number",
    cell: (one) => (one.predicted_tokens === null ? span("faint", UNKNOWN) : count(one.predicted_tokens)),
  },
  { title: "Actual", classes: "number", cell: actualHit },
  { title: "Outcome", cell: (one) => span(OUTCOME_TONES[one.outcome] ?? "bad", words(one.outcome)) },
];

function drawDecisions({ decisions }) {
  fillTable(byId("decisions"), DECISION_COLUMNS, decisions, "No request has finished yet.");
}
