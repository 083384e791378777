// The form: its controls, the work that it keeps, and its calls to the server.

import { answerCard, element, explain, usageLine } from "./reply.js";
import { ROUTE, SNIPPETS, asCard, parseInOrder, requestOf, spell } from "./request.js";

const EXAMPLE = {
  state: "I was charged twice for my March invoice. Please send the second payment back today, " +
    "because my rent is due tomorrow.",
  cards: [
    {
      id: "team", type: "choice", instructions: "Which team should reply?",
      criteria: "billing: charges and invoices\ntechnical: bugs and outages\nshipping: parcels and deliveries",
    },
    { id: "urgency", type: "score", instructions: "How urgent is it?", criteria: "can wait\nthis week\ntoday" },
    { id: "refund", type: "noul", instructions: "The customer wants money back.", criteria: "" },
  ],
};
const HINTS = {
  choice: "An option on each line, as label or label: description",
  score: "A level on each line, lowest first",
};
const KEPT = `adjudge playground 1 ${location.pathname}`; // in the tab's storage. The number is the format's version
const FIELDS = ["id", "type", "instructions", "criteria"];

const $ = (id) => document.getElementById(id);
const field = (card, name) => card.querySelector(`[name="${name}"]`);

let language = "curl";
let running = null; // aborts the decision in progress
let listing = null; // resolves once the latest list of models has come
let models = new Map(); // the entries of that list, by id
let chosen = ""; // the model, which outlasts the list
let ownQuestions = false; // whether the visitor has edited the questions, so that nothing may replace them

// The work.

function readWork() {
  const cards = [...$("questions").children].map((card) => ({
    ...Object.fromEntries(FIELDS.map((name) => [name, field(card, name).value])),
    original: card.dataset.original,
  }));
  const [isJson, truncate] = [$("is-json").checked, $("truncate").checked];
  return { model: chosen, state: $("state").value, isJson, truncate, cards, ownQuestions };
}

function showWork(work) {
  chosen = work.model ?? chosen;
  ownQuestions = Boolean(work.ownQuestions);
  $("state").value = work.state;
  $("is-json").checked = work.isJson;
  $("truncate").checked = work.truncate;
  $("questions").replaceChildren(...work.cards.map(newCard));
}

function keepWork() {
  try {
    sessionStorage.removeItem(KEPT); // so that work which is too large to keep leaves no older work in its place
    sessionStorage.setItem(KEPT, JSON.stringify(readWork()));
  } catch { // storage is full, or switched off
  }
}

function restoreWork() {
  try {
    showWork(JSON.parse(sessionStorage.getItem(KEPT)));
  } catch { // none was kept
    showWork(EXAMPLE);
  }
}

function newCard(values) {
  const card = $("question").content.firstElementChild.cloneNode(true);
  for (const name of FIELDS) field(card, name).value = values[name] ?? "";
  if (values.original) card.dataset.original = values.original;
  field(card, "remove").onclick = () => {
    card.remove();
    ownQuestions = true;
    changed();
  };
  return card;
}

// Returns the model's own questions, or else the example's, under ids that its calibration has not taken.
function startingCards() {
  const model = models.get(chosen), taken = model?.get("calibrated") ?? [];
  if (model?.has("questions")) return [...model.get("questions")].map((pair) => asCard(...pair));
  return EXAMPLE.cards.map((card) => {
    let id = card.id;
    while (taken.includes(id)) id += "_";
    return { ...card, id };
  });
}

function offerQuestions() {
  const cards = startingCards(), text = (each) => JSON.stringify(each, [...FIELDS, "original"]);
  if (ownQuestions || text(cards) === text(readWork().cards)) return;
  $("questions").replaceChildren(...cards.map(newCard));
  changed();
}

function changed() {
  running?.abort();
  if ($("usage").textContent) clearResult("The request has changed. Press Decide for its answers.");
  showError("");
  for (const card of $("questions").children) {
    const type = field(card, "type").value, criteria = field(card, "criteria");
    const rows = Math.min(12, Math.max(2, criteria.value.split("\n").length));
    Object.assign(criteria, { hidden: type === "noul", placeholder: HINTS[type] ?? "", rows });
    field(card, "instructions").placeholder = type === "noul" ? "A statement that is true or false" : "What to decide";
  }
  $("reset").hidden = !ownQuestions;
  showSnippet();
  keepWork();
}

// What the page shows of it.

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

function clearResult(words) {
  $("answers").replaceChildren(element("p", "empty", words));
  $("warnings").replaceChildren();
  $("usage").textContent = "";
}

function showResult(request, reply, milliseconds) {
  const empty = $("state").value.trim() ? [] : ["The state is empty, so the model read only the questions."];
  $("warnings").replaceChildren(...[...empty, ...(reply.warnings ?? [])].map((text) => element("p", "warning", text)));
  $("answers").replaceChildren(...[...request.get("questions")].map((pair) => answerCard(...pair, reply)));
  $("usage").textContent = usageLine(reply, milliseconds);
}

function showSnippet() {
  const keyed = !$("key-field").hidden;
  $("key-note").hidden = !keyed;
  $("copy").textContent = "Copy";
  try {
    $("code").textContent = SNIPPETS[language](requestOf(readWork()), keyed);
    $("copy").disabled = false;
  } catch (error) {
    $("code").textContent = error.message;
    $("copy").disabled = true;
  }
}

async function copy() {
  try {
    await navigator.clipboard.writeText($("code").textContent);
    $("copy").textContent = "Copied";
  } catch { // plain HTTP from another machine has no clipboard
    getSelection().selectAllChildren($("code"));
    $("copy").textContent = "Press Ctrl + C";
  }
}

// The server.

async function call(url, parse, options = {}) {
  const key = $("key").value.trim();
  if (/[^!-~]/.test(key)) throw new Error("An API key has only ASCII characters, and no spaces.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(url, { ...options, headers }).catch(() => null);
  if (!response) throw new Error("The server did not answer. Check that it is still running.");
  if (response.status === 401) {
    $("key-field").hidden = false;
    throw new Error(key ? "The API key is wrong." : "This server needs its API key. Enter it above.");
  }
  const reply = await response.text().then(response.ok ? parse : JSON.parse).catch(() => null);
  if (response.ok && reply) return reply;
  throw new Error(reply?.error?.message ? explain(reply.error) : `The server answered ${response.status}.`);
}

async function listModels() {
  const key = $("key").value;
  const reply = await call("v1/models", parseInOrder).catch((error) => error);
  if (key !== $("key").value) return; // a later call has the key that counts
  if (reply instanceof Error) {
    showError(reply.message);
  } else {
    showError("");
    models = new Map(reply.get("data").map((model) => [model.get("id"), model]));
    const ids = [...models.keys()];
    if (!models.has(chosen)) {
      chosen = ids.find((id) => models.get(id).has("questions")) ?? ids[0];
      if ($("usage").textContent) changed();
    }
    $("model").replaceChildren(...ids.map((id) => new Option(id, id, false, id === chosen)));
    offerQuestions();
  }
  showSnippet();
}

async function decide() {
  $("decide").textContent = "Deciding…";
  await (models.size ? listing : listModels()); // which may bring the server's own questions
  running?.abort();
  const own = (running = new AbortController());
  $("decide").textContent = "Deciding…";
  showError("");
  try {
    const request = requestOf(readWork()), start = performance.now();
    const reply = await call(ROUTE, JSON.parse, { method: "POST", body: spell(request), signal: own.signal });
    if (!own.signal.aborted) showResult(request, reply, performance.now() - start);
  } catch (error) {
    if (!own.signal.aborted) {
      clearResult("No answers.");
      showError(error.message);
    }
  }
  if (running === own) $("decide").textContent = "Decide";
}

// The controls.

$("add").onclick = () => {
  const ids = readWork().cards.map((card) => card.id);
  let number = ids.length + 1;
  while (ids.includes(`q${number}`)) number++;
  const card = $("questions").appendChild(newCard({ id: `q${number}`, type: "noul" }));
  ownQuestions = true;
  changed();
  field(card, "instructions").focus();
};
$("reset").onclick = () => {
  if (!confirm("Replace your questions with those that the page starts from?")) return;
  ownQuestions = false;
  offerQuestions();
  changed();
};
const tabs = document.querySelectorAll("[data-language]");
for (const tab of tabs) {
  tab.onclick = () => {
    language = tab.dataset.language;
    for (const each of tabs) each.setAttribute("aria-pressed", each === tab);
    showSnippet();
  };
}
$("decide").onclick = decide;
$("copy").onclick = copy;
$("key").onchange = () => (listing = listModels());
$("model").oninput = () => {
  chosen = $("model").value;
  offerQuestions();
};
document.addEventListener("input", ({ target }) => {
  if ($("questions").contains(target)) ownQuestions = true;
  if (target === $("key")) showError("");
  else changed();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) decide();
});

restoreWork();
changed();
listing = listModels();
