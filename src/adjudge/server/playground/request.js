// From the form's values to a request, and from that to JSON, curl or Python. Nothing here touches the page.
// A request's objects are Maps, since a plain one would move keys such as "2" to the front.

export const ROUTE = new URL("v1/systemone", location.href).href; // relative, so that it works behind a proxy's path

class Source {
  // JSON as it was typed, so that the server sees its repeated keys and long numbers.
  constructor(text) {
    try {
      JSON.parse(text);
    } catch (error) {
      throw new Error(`The state is not JSON: ${error.message}`);
    }
    this.text = text.trim();
  }
}

function uniqueMap(pairs, what) {
  const map = new Map();
  for (const [key, value] of pairs) {
    if (map.has(key)) throw new Error(`The ${what} "${key}" appears twice. Give each its own.`);
    map.set(key, value);
  }
  return map;
}

export function parseInOrder(json) {
  // A prefix keeps each key in its place until its object becomes a Map.
  const prefixed = json.replace(/"(?:[^"\\]|\\.)*"(:?)/g, (text, colon) => (colon ? `"_${text.slice(1)}` : text));
  return JSON.parse(prefixed, (_, value) => {
    if (value?.constructor !== Object) return value;
    return new Map(Object.entries(value).map(([key, item]) => [key.slice(1), item]));
  });
}

// Returns a card's values for one of the server's questions. The fields cannot hold all of a definition, such as the
// order in which its options are read, so it is kept in `original`.
export function asCard(id, definition) {
  const oneLine = (text) => String(text).replace(/\s+/g, " ");
  const type = definition.get("type"), options = type === "noul" ? [] : definition.get("criteria");
  const lines = options instanceof Map ? [...options].map((pair) => pair.filter(Boolean).join(": ")) : options;
  const [instructions, criteria] = [oneLine(definition.get("instructions")), lines.map(oneLine).join("\n")];
  return { id, type, instructions, criteria, original: spell(definition) };
}

function questionOf(card) {
  const id = card.id.trim(), type = card.type, instructions = card.instructions.trim();
  if (!id) throw new Error("A question has no id. Give it a short name.");
  if (card.original) {
    const definition = parseInOrder(card.original), unedited = asCard(id, definition);
    if (["type", "instructions", "criteria"].every((name) => card[name] === unedited[name])) return [id, definition];
  }
  if (!instructions) throw new Error(`The question "${id}" is blank. Write what to decide, or remove it.`);
  const lines = card.criteria.split("\n").map((line) => line.trim()).filter(Boolean);
  const question = new Map([["type", type], ["instructions", instructions]]);
  if (type !== "noul" && !lines.length) throw new Error(`The question "${id}" needs options, one on each line.`);
  if (type === "score") question.set("criteria", lines);
  if (type === "choice") {
    const pairs = lines.map((line) => line.match(/^(.+?):\s+(.*)$/)?.slice(1) ?? [line, null]);
    const options = uniqueMap(pairs, "option");
    question.set("criteria", pairs.some(([, description]) => description) ? options : lines);
  }
  return [id, question];
}

export function requestOf({ model, state, isJson, truncate, cards }) {
  if (!cards.length) throw new Error("Add a question first.");
  const request = new Map(model ? [["model", model]] : []);
  request.set("state", isJson ? new Source(state) : state);
  request.set("questions", uniqueMap(cards.map(questionOf), "id"));
  if (truncate) request.set("allow_truncation", true);
  return request;
}

export function spell(value, python = false, indent = "") {
  if (value instanceof Source) return python ? `json.loads(${JSON.stringify(value.text)})` : value.text;
  if (Array.isArray(value)) return `[${value.map((item) => spell(item, python)).join(", ")}]`;
  if (value instanceof Map) {
    const inner = indent + (python ? "    " : "  ");
    const members = [...value].map(([key, item]) => `\n${inner}${JSON.stringify(key)}: ${spell(item, python, inner)}`);
    return `{${members.join(",")}\n${indent}}`;
  }
  if (python && [true, false, null].includes(value)) return { true: "True", false: "False", null: "None" }[value];
  return JSON.stringify(value);
}

// The key itself never goes into what is copied.
const EXPORT = "first run export ADJUDGE_API_KEY=YOUR_KEY";
export const SNIPPETS = {
  curl(request, keyed) {
    const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
    const key = keyed ? ` \\\n  -H "Authorization: Bearer \${ADJUDGE_API_KEY:?${EXPORT}}"` : "";
    return `curl -s ${quoted(ROUTE)}${key} \\\n  -H 'Content-Type: application/json' \\\n  -d ${quoted(spell(request))}`;
  },
  python(request, keyed) {
    const key = keyed ? ', "Authorization": "Bearer " + os.environ["ADJUDGE_API_KEY"]' : "";
    return [
      ...(keyed ? [`# In the shell, ${EXPORT}`] : []),
      `import json${keyed ? "\nimport os" : ""}\nfrom urllib.request import Request, urlopen\n`,
      `body = ${spell(request, true)}`,
      `headers = {"Content-Type": "application/json"${key}}`,
      `with urlopen(Request(${JSON.stringify(ROUTE)}, json.dumps(body).encode(), headers)) as reply:`,
      "    print(json.dumps(json.load(reply), indent=2))",
    ].join("\n");
  },
};
