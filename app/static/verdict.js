// Puts an answer into words. A model only ranks the classes that it knows, so every headline says how many there are.

const CLEAR_FROM = 0.8;
// A label with at least this fraction of the top probability is a rival, even if it is not in the prediction set.
const RIVAL_FROM = 0.5;
const MAX_NAMED = 3;
const FLOWERS = ["daisy", "dandelion", "roses", "sunflowers", "tulips"];
const OR = new Intl.ListFormat("en-GB", { type: "disjunction" });
const ERROR_TITLES = {
  unreadable_image: "This file cannot be read",
  too_large: "This image is too large",
  overloaded: "The server is busy",
  timeout: "The server is not answering",
  unreachable: "No answer from the server",
};
const WAITING = { kind: "waiting", badge: "Working", condition: "", headline: "Looking…", reason: "", tag: "…" };
const NOT_CALIBRATED =
  "This model is not calibrated, so it cannot say how sure it is, or notice an image of something else. " +
  "These are the network's raw probabilities.";

export function percent(probability) {
  if (probability > 0.999) return ">99.9%";
  return probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
}

/** Such as "5 flowers" or "1,000 classes". */
export function describeClasses(labels) {
  const areFlowers = labels.every((label) => FLOWERS.includes(label));
  return `${labels.length.toLocaleString("en")} ${areFlowers ? "flowers" : "classes"}`;
}

/** `answer` is undefined while the request is pending. The returned `tag` is the word under the thumbnail. */
export function verdictOn(answer, labels) {
  if (!answer) return WAITING;
  if (answer.error) return verdictOnError(answer.error);
  const classes = describeClasses(labels);
  if (answer.result.unfamiliar) return verdictOnUnfamiliar(answer.result, classes);
  const [{ label }] = answer.result.predictions;
  return { condition: `Closest of ${classes}`, headline: label, tag: label, ...leadOf(answer.result, classes) };
}

export const inOneLine = ({ badge, condition, headline }) =>
  condition ? `${badge}. ${condition}: ${headline}` : headline;

function verdictOnError({ code, message }) {
  const headline = ERROR_TITLES[code] ?? "That did not work";
  return { kind: "error", badge: "Error", condition: "", headline, reason: message, tag: "error" };
}

function verdictOnUnfamiliar({ novelty }, classes) {
  return {
    kind: "unfamiliar",
    badge: "Unfamiliar",
    condition: `It knows only ${classes}`,
    headline: "This looks like none of them",
    reason:
      `This is stranger than ${Math.min(99, Math.floor(100 * novelty))}% of its test images, so the bars mean ` +
      "little. One ordinary image in twenty gets this verdict too.",
    tag: "unfamiliar",
  };
}

/** The verdict according to how far the top label is ahead of the others. */
function leadOf({ predictions, prediction_set: shortlist }, classes) {
  const [{ label, probability }] = predictions;
  const rivals = predictions.filter((guess) => guess.probability >= RIVAL_FROM * probability);
  const [, ...others] = new Set([...rivals.map((guess) => guess.label), ...(shortlist ?? [])]);
  const given = `If the image shows one of its ${classes}`;
  if (others.length && probability < CLEAR_FROM) {
    const reason = shortlist ? `${given}, the model cannot choose between these.` : NOT_CALIBRATED;
    return { kind: "torn", badge: "Torn", headline: alternatives([label, ...others]), reason, tag: `${label}?` };
  }
  if (!shortlist) return { kind: "uncalibrated", badge: "Best guess", reason: NOT_CALIBRATED };
  if (others.length || probability < CLEAR_FROM) {
    const doubt = others.length ? `the model cannot rule out ${alternatives(others)}` : "there is room for doubt";
    return { kind: "leaning", badge: "Leaning", reason: `${given}, this is the likeliest, but ${doubt}.` };
  }
  return { kind: "clear", badge: "Clear lead", reason: `${given}, this is very likely the one.` };
}

function alternatives(labels) {
  const rest = labels.length - MAX_NAMED;
  return OR.format(rest > 1 ? [...labels.slice(0, MAX_NAMED), `${rest} others`] : labels);
}
