// The verdict, the bars and the facts of one answer.

import { byId, cssPercent, element, setText, whenChanged } from "./dom.js";
import { percent, verdictOn, verdictOnError, WAITING } from "./verdict.js";

const FINAL_ERRORS = ["unreadable_image", "too_large"];

/** `answer` and `dropout` are outcomes, or undefined while they are awaited. */
export function showAnswer({ filename, model, answer, dropout, explainedLabel, onChooseLabel }) {
  const { result, error } = answer ?? {};
  const verdict = result ? verdictOn(result, model.labels.length) : error ? verdictOnError(error) : WAITING;
  byId("answer").dataset.kind = verdict.kind;
  setText("filename", filename);
  setText("verdict", verdict.badge);
  setText("headline", verdict.headline);
  setText("stage-verdict", `${verdict.badge} · ${verdict.headline}`);
  setText("reason", verdict.reason);
  setText("announcement", answer ? `${filename}. ${verdict.badge}: ${verdict.headline}. ${verdict.reason}` : "");
  byId("retry").hidden = !error || FINAL_ERRORS.includes(error.code);

  const predictions = result?.predictions ?? [];
  showBars(result, onChooseLabel);
  predictions.forEach(({ index, label }, rank) => {
    const bar = byId("bars").children[rank].firstChild;
    bar.setAttribute("aria-pressed", label === explainedLabel);
    showSpread(bar, dropout?.result?.predictions.find((sampled) => sampled.index === index));
  });
  byId("spread-legend").hidden = !result || !dropout;
  if (dropout) setText("spread-note", spreadInWords(dropout));

  byId("facts").hidden = !result;
  if (result) showFacts(answer);
}

// Rebuilt only for a new result, so that a bar keeps the keyboard's focus while its heat map arrives.
const showBars = whenChanged((result, onChooseLabel) => {
  const bars = (result?.predictions ?? []).map(({ label, probability }) => {
    const fill = element("i", "fill");
    fill.style.width = cssPercent(probability);
    const bar = element(
      "button",
      "bar",
      element("span", "label", label),
      element("span", "probability", percent(probability)),
      element("span", "deviation"),
      element("span", "track", fill, element("i", "spread")),
    );
    bar.title = "Show the heat map for this label";
    bar.addEventListener("click", () => onChooseLabel(label));
    return element("li", "", bar);
  });
  byId("bars").replaceChildren(...bars);
});

function showSpread(bar, sampled) {
  const whisker = bar.querySelector(".spread");
  whisker.hidden = !sampled;
  bar.querySelector(".deviation").textContent = sampled ? `±${(100 * sampled.std).toFixed(1)}` : "";
  if (!sampled) return;
  whisker.style.left = cssPercent(Math.max(0, sampled.probability - sampled.std));
  whisker.style.right = cssPercent(Math.max(0, 1 - sampled.probability - sampled.std));
}

function spreadInWords({ reply, error }) {
  if (error) return `No dropout spread. ${error.message}`;
  return `Mean ± standard deviation of ${reply.samples} dropout samples`;
}

function showFacts({ reply, milliseconds }) {
  setText("fact-model", reply.model);
  setText("fact-device", `${reply.device.toUpperCase()} · ${reply.precision}`);
  setText("fact-crops", String(reply.crops));
  setText("fact-time", `${Math.round(milliseconds).toLocaleString("en")} ms`);
}
