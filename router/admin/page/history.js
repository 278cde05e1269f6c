// The router gives totals since its start. Rates come from the readings that this page has kept.

const KEEP_S = 300;
const WINDOW_S = 60;
const SMOOTH_S = 10;

function minus(after, before) {
  if (typeof after === "number") return after - (before ?? 0);
  return Object.fromEntries(Object.entries(after).map(([key, one]) => [key, minus(one, before?.[key])]));
}

/** Over the verified requests, so that the three compare; over all if there are none. */
function hitRates({ served, verified, engines }) {
  const sums = verified.requests ? verified : served;
  const counted = Math.max(0, engines.queried_tokens);
  const share = (tokens) => (sums.predicted_requests ? ratio(tokens, sums.prompt_tokens) : null);
  return {
    best: share(sums.best_cached_tokens),
    predicted: share(sums.predicted_cached_tokens),
    // The engines' own counters include other routers' traffic.
    actual: ratio(verified.actual_cached_tokens, verified.prompt_tokens) ?? (counted ? engines.hit_tokens / counted : null),
  };
}

class Readings {
  #all = [];

  add(state, at) {
    const last = this.#all.at(-1);
    // Totals that fall are another process's. After a long gap there is no "last minute".
    if (last && (state.totals.served.requests < last.totals.served.requests || at - last.at > WINDOW_S)) {
      this.#all = [];
    }
    const backends = new Map(state.backends.map((row) => [row.url, row.totals]));
    this.#all = [...this.#all.filter((one) => at - one.at <= KEEP_S), { at, totals: state.totals, backends }];
  }

  /** What happened lately; or, with `seconds` null, ever, if nothing has happened lately. */
  period() {
    const last = this.#all.at(-1);
    const first = this.#all.find((one) => last.at - one.at <= WINDOW_S);
    const lately = minus(last.totals, first.totals);
    const perSecond = ratio(lately.served.requests, last.at - first.at);
    if (!lately.served.requests) {
      return { seconds: null, perSecond, totals: last.totals, of: (url) => last.backends.get(url) };
    }
    const of = (url) => {
      const [now, then] = [last.backends.get(url), first.backends.get(url)];
      // A backend that left and came back counts from zero.
      return then?.served.requests > now.served.requests ? now : minus(now, then);
    };
    return { seconds: last.at - first.at, perSecond, totals: lately, of };
  }

  /** The hit rates at each reading, with its age in seconds. */
  curve() {
    const now = this.#all.at(-1).at;
    return this.#all.map((reading) => {
      const start = this.#all.find((one) => reading.at - one.at <= SMOOTH_S);
      return { age: now - reading.at, ...hitRates(minus(reading.totals, start.totals)) };
    });
  }
}
