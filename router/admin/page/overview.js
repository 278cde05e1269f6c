// The top of the page: health, warnings, the main figures and the chart.

const HITS = { best: "Best available", predicted: "Predicted", actual: "Actual" };

function showHealth(text, tone) {
  const health = byId("health");
  health.className = `state ${tone}`;
  if (health.textContent !== text) health.textContent = text; // screen readers speak each change
}

function drawHealth({ backends }) {
  const up = backends.filter((row) => row.healthy).length;
  const draining = backends.filter((row) => row.draining).length;
  const tone = !up ? "bad" : up < backends.length ? "warn" : "good";
  const text = `${up} of ${backends.length} backends up${draining ? `, ${draining} draining` : ""}`;
  showHealth(backends.length ? text : "No backends", tone);
}

function drawWarnings(state) {
  // A wrong flag is usually wrong on the whole fleet, which is one line.
  const servers = new Map();
  for (const { url, warnings } of [...state.backends, ...state.renderers]) {
    for (const text of warnings) servers.set(text, (servers.get(text) ?? new Set()).add(url));
  }
  const ofServers = [...servers].map(([text, urls]) => {
    const subject = urls.size > 1 ? `Each of ${urls.size} servers` : [...urls][0];
    return Object.assign(element("li", "", element("b", "", subject), ` ${text}`), {
      title: [...urls].join("\n"),
    });
  });
  byId("warnings").replaceChildren(...state.warnings.map((text) => element("li", "", text)), ...ofServers);
}

function figure(id, title, value, note) {
  const parts = [element("dt", "", title), element("dd", "figure", value), element("dd", "note", note)];
  return Object.assign(element("div", "", ...parts), { id });
}

function missCauses(mismatches) {
  const causes = Object.entries(mismatches).filter(([, times]) => times > 0);
  const commonest = causes.sort((a, b) => b[1] - a[1]).slice(0, 3);
  return commonest.map(([cause, times]) => `${words(cause)} ×${count(times)}`).join(", ");
}

function drawFigures(state, { seconds, perSecond, totals }) {
  const { served, verified } = totals;
  const rates = hitRates(totals);
  const rate = rates.actual ?? rates.predicted;
  const isGuess = rate !== null && rates.actual === null;
  const tokens = isGuess ? served.prompt_tokens : verified.prompt_tokens || totals.engines.queried_tokens;
  const source = isGuess || verified.requests ? "" : ", by the engines' counters";
  const whyUnknown = served.requests ? "no prompt was rendered, and no reply gave cached_tokens" : "no request yet";
  const whyUnverified = served.requests ? "no reply gave cached_tokens" : "no request yet";
  const causes = missCauses(totals.mismatches);
  const inFlight = state.backends.reduce((sum, row) => sum + row.in_flight, 0);
  byId("period").textContent = seconds ? `in the last ${duration(seconds)}` : "since the router started";
  byId("figures").replaceChildren(
    figure(
      "hit-rate",
      isGuess ? "Hit rate, predicted" : "Hit rate",
      percent(rate, 1),
      rate === null ? whyUnknown : `of ${count(tokens)} prompt tokens${source}`,
    ),
    figure(
      "accuracy",
      "Exact predictions right",
      percent(ratio(totals.exact_matched, totals.exact_checked), 1),
      totals.exact_checked
        ? `${count(totals.exact_matched)} of ${count(totals.exact_checked)}, to the token`
        : "none was checked",
    ),
    figure(
      "traffic",
      "Requests a second",
      perSecond?.toFixed(perSecond < 100 ? 1 : 0) ?? NOTHING,
      `${count(inFlight)} in flight, ${count(state.queued_requests)} held in the router`,
    ),
    figure(
      "verified",
      "Replies verified",
      percent(ratio(verified.requests, served.requests)),
      !verified.requests ? whyUnverified : causes ? `differed: ${causes}` : "none differed",
    ),
  );
  const sums = verified.requests ? verified : served;
  const unknown = sums.requests - sums.predicted_requests;
  const isUnderrated = unknown > 0 && sums.predicted_requests > 0;
  byId("aside").textContent = isUnderrated ? `${count(unknown)} of ${count(sums.requests)} had no prediction.` : "";
  byId("legend").replaceChildren(
    ...Object.entries(HITS).map(([hit, title]) => span(`state ${hit}`, span("", `${title} ${percent(rates[hit], 1)}`))),
  );
}

function drawChart(readings) {
  const seconds = Math.max(30, readings[0].age);
  const steps = (hit) =>
    readings.map((point, index) => {
      if (point[hit] === null) return "";
      const place = `${100 - (100 * point.age) / seconds} ${100 - 100 * Math.min(1, point[hit])}`;
      return (readings[index - 1]?.[hit] ?? null) === null ? `M${place}h0` : `L${place}`;
    });
  const curves = ["best", "actual", "predicted"].map((hit) => line(hit, steps(hit).join("")));
  byId("chart").replaceChildren(line("grid", "M0 0h100M0 50h100M0 100h100"), ...curves);
  byId("span").textContent = `${duration(seconds)} ago`;
}
