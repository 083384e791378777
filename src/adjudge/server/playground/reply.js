// From the server's replies to the page's elements and words. Text only ever enters the page as text nodes.

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function sharesOf(answer, question) {
  if (answer.type === "noul") return [["yes", answer.noul], ["no", 1 - answer.noul]];
  const criteria = question.get("criteria");
  const labels = criteria instanceof Map ? [...criteria.keys()] : criteria;
  return labels.map((label, level) => [label, answer.probabilities[answer.type === "score" ? level : label]]);
}

export function answerCard(id, question, { answers, usage }) {
  const own = (object) => (object && Object.hasOwn(object, id) ? object[id] : undefined);
  const answer = own(answers), windows = own(usage.windows), cuts = own(usage.cuts) ?? {};
  const shares = sharesOf(answer, question);
  const best = shares.reduce((first, second) => (second[1] > first[1] ? second : first));
  const heading = element("h3", "", id);
  const note = (className, text) => heading.append(element("span", className, text));
  if (answer.type === "score") note("quiet", `${answer.score.toFixed(2)} on a scale from 0 to ${shares.length - 1}`);
  if ("label_mass" in answer) note("quiet", `the options have ${percent(answer.label_mass)} of the reply's probability`);
  if ("review" in answer) note(answer.review ? "badge" : "badge good", answer.review ? "needs review" : "no review needed");
  if ("model" in answer) note("quiet", `answered by ${answer.model}`);
  if (windows) note("badge", `read in ${windows} windows`);
  for (const [part, tokens] of Object.entries(cuts)) note("badge", `${count(tokens, "token")} cut from the ${part}`);
  const rows = shares.map((pair) => {
    const bar = element("div", "bar");
    bar.style.width = percent(pair[1]);
    const cells = [element("span", "", pair[0]), element("div", "track", bar), element("span", "", percent(pair[1]))];
    return element("div", pair === best ? "option chosen" : "option", ...cells);
  });
  return element("div", "answer", heading, ...rows);
}

export function usageLine({ model, usage }, milliseconds) {
  const [state, time] = [usage.state_tokens, Math.round(milliseconds)].map((number) => number.toLocaleString("en"));
  return `${count(usage.input_tokens, "token")} read · ${state} in the state · ${time} ms · ${model}`;
}

// The server's messages read "cause; fix", and name its flags. A visitor has only the page's controls.
export function explain({ message, code, status }) {
  const cause = message.replace(/; [^;]*$/, "").replace(/ \(--[a-z-]+\)/, "")
    .replace(/--[a-z-]+ is\b/, "this server's limit is")
    .replace(/\b(head_)?max_len (is )?/, (_, __, is) => `the model's limit ${is ?? "of "}`);
  const sentence = `${cause[0].toUpperCase()}${cause.slice(1)}.`;
  if (message.includes("--allow-truncation")) return `${sentence} Shorten it, or tick “Allow truncation”.`;
  if (message.includes("calibrated without truncation")) return `${sentence} Shorten the text.`;
  if (message.includes("the one that was calibrated")) return `${sentence} Give it another id, or press “Reset”.`;
  if (code === "context_length_exceeded" || status === 413 || message.includes("--max-")) {
    return `${sentence} Use a shorter text, or fewer questions or options.`;
  }
  return status === 503 ? `${sentence} Try again shortly.` : message;
}
