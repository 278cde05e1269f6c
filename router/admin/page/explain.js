// The box that explains a pasted request.

const LEAST_TERM_S = 0.00005;
const TERMS_SHOWN = 2;
const PROMPT_FIELDS = { "/v1/completions": "prompt", "/v1/responses": "input" };

let sample = "";

/** Keeps a working example in the box until the user has written their own. */
function offerSample(model) {
  const box = byId("body");
  if (box.value !== sample || box === document.activeElement) return;
  const field = PROMPT_FIELDS[byId("route").value];
  const prompt = field ? `"${field}": "Hello"` : '"messages": [{"role": "user", "content": "Hello"}]';
  const limit = byId("route").value === "/v1/messages" ? '\n  "max_tokens": 64,' : "";
  box.value = sample = `{\n  "model": ${JSON.stringify(model ?? "")},${limit}\n  ${prompt}\n}`;
}

const milliseconds = (seconds) =>
  (1000 * seconds).toLocaleString("en-US", { minimumFractionDigits: 1, maximumFractionDigits: 1 });

function describeTerms(terms) {
  const felt = Object.entries(terms).filter(([, seconds]) => Math.abs(seconds) >= LEAST_TERM_S);
  const texts = felt
    .sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]))
    .map(([term, seconds]) => `${term} ${milliseconds(seconds)}`);
  const [first, rest] = [texts.slice(0, TERMS_SHOWN).join(", "), texts.slice(TERMS_SHOWN).join(", ")];
  return rest ? element("details", "", element("summary", "", first), rest) : first;
}

function describeAnswer({ prompt_tokens, chosen, render_failure, backends }) {
  const offers = [...backends].sort((a, b) => a.cost - b.cost);
  const winner = offers.find((offer) => offer.url === chosen);
  const isPriced = offers.some((offer) => "prefill" in offer.terms); // other policies have no seconds
  const hit = ({ cached_tokens, offloaded_tokens }) => {
    const offloaded = offloaded_tokens ? ` (${count(offloaded_tokens)} offloaded)` : "";
    return meter(ratio(cached_tokens, prompt_tokens), "actual", count(cached_tokens) + offloaded);
  };
  const costs = [
    { title: "Cost, ms", classes: "number", cell: (offer) => milliseconds(offer.cost) },
    { title: "Made of", classes: "terms", cell: (offer) => describeTerms(offer.terms) },
  ];
  const columns = [
    { title: "Backend", cell: (offer) => name(placeName(offer, offers)) },
    { title: "Cached tokens", cell: hit },
    { title: "In flight", classes: "number", cell: (offer) => count(offer.in_flight) },
    ...(isPriced ? costs : []),
  ];
  const why =
    prompt_tokens === null
      ? `, by load: it could not be rendered (${words(render_failure)}).`
      : `, which holds ${count(winner.cached_tokens)} of its ${count(prompt_tokens)} tokens.`;
  const table = fillTable(element("table"), columns, offers, "", (one) => (one === winner ? "chosen" : ""));
  return [element("p", "", "It would go to ", element("b", "", chosen), why), element("div", "scroll short", table)];
}

const typedKey = () => byId("key").value.trim();

/** Nothing for text that no header can hold. */
const credentials = () => (/^[ -~]+$/.test(typedKey()) ? { Authorization: `Bearer ${typedKey()}` } : null);

async function askRouter() {
  if (typedKey() && !credentials()) throw new Error("An API key has only ASCII characters.");
  const headers = { "Content-Type": "application/json", ...credentials() };
  // The text goes as it is: parsing it here would reorder keys and round numbers.
  const request = { method: "POST", headers, body: byId("body").value };
  const reply = await fetch(`explain${byId("route").value}`, request).catch(() => {
    throw new Error("The router did not answer.");
  });
  const answer = await reply.json().catch(() => null);
  if (reply.ok && answer) return answer;
  const said = answer?.error?.message ?? answer?.error; // an engine refuses a key with bare text
  throw new Error(`${reply.status}: ${said ?? "The reply is not the router's."}`);
}

async function explain(event) {
  event.preventDefault();
  byId("ask").disabled = true;
  try {
    byId("answer").replaceChildren(...describeAnswer(await askRouter()));
  } catch (error) {
    byId("answer").replaceChildren(element("p", "problem", error.message));
  } finally {
    byId("ask").disabled = false;
  }
}
