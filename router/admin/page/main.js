// Reads the router's state every second, and draws it.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;

const readings = new Readings();
let isPaused = false;
let heardAt = new Date();
let firstModel;

/** Drawing would wipe out text that the user is about to copy. */
function isSelecting() {
  const selection = getSelection();
  return !selection.isCollapsed && [...document.querySelectorAll(".live")].some((one) => one.contains(selection.anchorNode));
}

function askForKey() {
  const advice = typedKey() ? "That API key is no tenant's." : "Enter a tenant's API key above to see its requests.";
  fillTable(byId("decisions"), DECISION_COLUMNS, [], advice);
}

function draw(state, insight) {
  if (insight) drawInsight(insight, `in the last ${duration(insight.seconds)}`);
  const period = readings.period();
  drawHealth(state);
  drawWarnings(state);
  drawFigures(state, period);
  drawChart(readings.curve());
  drawBackends(state, period);
  drawRenderers(state);
  if (state.decisions_need_key) askForKey();
  else drawDecisions(state);
  firstModel = state.backends.flatMap((row) => row.models)[0];
  offerSample(firstModel);
}

async function read(route) {
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const reply = await fetch(route, { cache: "no-store", headers: { ...credentials() }, signal });
    return reply.ok ? await reply.json() : null;
  } catch {
    return null;
  }
}

async function refresh() {
  const [state, insight] = await Promise.all([read("state"), read("insight")]);
  document.body.classList.toggle("stale", !state);
  if (!state) return showHealth(`No answer from the router since ${heardAt.toLocaleTimeString()}`, "bad");
  heardAt = new Date();
  readings.add(state, performance.now() / 1000);
  if (isPaused) showHealth("Paused", "faint");
  else if (isSelecting()) showHealth("Paused while text is selected", "faint");
  else draw(state, insight);
}

function poll() {
  refresh().finally(() => setTimeout(poll, POLL_MS));
}

byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  byId("pause").textContent = isPaused ? "Resume" : "Pause";
});
byId("route").addEventListener("change", () => offerSample(firstModel));
byId("question").addEventListener("submit", explain);
poll();
