// An answer in plain words. They claim no more than the model's calibration vouches for.

// A model that is right nine times in ten can have a shortlist of one even at even odds, which is not "sure".
const SURE_FROM = 0.8;
const MOST_NAMED = 3;
const ERROR_TITLES = {
  unreadable_image: "This file cannot be read",
  too_large: "This picture is too large",
  overloaded: "The server is busy",
  unreachable: "No answer from the server",
};

export const WAITING = { kind: "waiting", badge: "Working", headline: "Looking…", reason: "" };

export function percent(probability) {
  if (probability > 0.999) return ">99.9%";
  return probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
}

export function verdictOnError({ code, message }) {
  return { kind: "error", badge: "Error", headline: ERROR_TITLES[code] ?? "That did not work", reason: message };
}

export function verdictOn({ predictions, prediction_set: shortlist, novelty, unfamiliar }, classCount) {
  const [{ label, probability }] = predictions;
  const classes = `${classCount.toLocaleString("en")} classes`;
  if (shortlist === null) {
    return {
      kind: "uncalibrated",
      badge: "Best guess",
      headline: label,
      reason:
        "This model is not calibrated, so it cannot say how sure it is, or notice a picture of something else. " +
        "These are the network's raw probabilities.",
    };
  }
  if (unfamiliar) {
    return {
      kind: "unfamiliar",
      badge: "Unfamiliar",
      headline: "Not like anything it knows",
      reason:
        `The nearest of its ${classes} is “${label}”, but this looks stranger to it than ` +
        `${Math.floor(100 * novelty)}% of its test pictures. One ordinary picture in twenty gets this verdict too.`,
    };
  }
  if (shortlist.length > 1) {
    return {
      kind: "torn",
      badge: "Torn between",
      headline: alternatives(shortlist),
      reason: `If the picture shows one of its ${classes}, it is probably among these. None of them can be ruled out.`,
    };
  }
  if (probability < SURE_FROM) {
    return {
      kind: "leaning",
      badge: "Leaning to",
      headline: label,
      reason: `This is the only one of its ${classes} to make the shortlist, but it leaves room for doubt.`,
    };
  }
  return {
    kind: "sure",
    badge: "Sure",
    headline: label,
    reason: `If the picture shows one of its ${classes}, this is very likely the one. No other comes close.`,
  };
}

function alternatives(labels) {
  const rest = labels.length - MOST_NAMED;
  const named = rest > 1 ? [...labels.slice(0, MOST_NAMED), `${rest} others`] : labels;
  return new Intl.ListFormat("en-GB", { type: "disjunction" }).format(named);
}
