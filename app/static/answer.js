// Renders one image's answer: the verdict, the probability bars and the request details.

import { isBadFile } from "./api.js";
import { byId, cssPercent, element, setText, whenChanged } from "./dom.js";
import { inOneLine, percent } from "./verdict.js";

/** `answer` and `dropout` are values of `Upload.outcome`: undefined while the request is pending. */
export function showAnswer({ filename, verdict, answer, model, dropout, explainedLabel, onChooseLabel }) {
  const { result, error } = answer ?? {};
  byId("answer").dataset.kind = verdict.kind;
  setText("filename", filename);
  setText("verdict", verdict.badge);
  setText("condition", verdict.condition);
  setText("finding", verdict.headline);
  setText("reason", verdict.reason);
  setText("announcement", answer ? `${filename}. ${inOneLine(verdict)}. ${verdict.reason}` : "");
  byId("retry").hidden = !error || isBadFile(error);

  const predictions = result?.predictions ?? [];
  showBars(result, onChooseLabel);
  byId("bars").classList.toggle("with-dropout", model.uncertainty);
  predictions.forEach(({ index, label }, rank) => {
    const bar = byId("bars").children[rank].firstChild;
    bar.disabled = !model.explain;
    bar.title = model.explain ? "Show the heat map for this label" : "";
    bar.setAttribute("aria-pressed", label === explainedLabel);
    showSpread(bar, dropout?.result?.predictions.find((sampled) => sampled.index === index));
  });
  showSpreadLegend(dropout ?? {});

  byId("facts").hidden = !result;
  if (result) showFacts(answer);
}

// Rebuilt only for a new result, so that a bar keeps the keyboard focus while its heat map loads.
const showBars = whenChanged((result, onChooseLabel) => {
  const bars = (result?.predictions ?? []).map(({ label, probability }) => {
    const fill = element("i", "fill");
    fill.style.width = cssPercent(probability);
    const bar = element(
      "button",
      "bar",
      element("span", "label", label),
      element("span", "probability", percent(probability)),
      element("span", "track", fill, element("i", "spread")),
      element("span", "deviation"),
    );
    bar.addEventListener("click", () => onChooseLabel(label));
    return element("li", "", bar);
  });
  byId("bars").replaceChildren(...bars);
});

function showSpread(bar, sampled) {
  const whisker = bar.querySelector(".spread");
  whisker.hidden = !sampled;
  // Show the dropout mean too, since it can be far from the bar's probability.
  const figures = sampled ? `${percent(sampled.probability)} ± ${(100 * sampled.std).toFixed(1)}` : "";
  bar.querySelector(".deviation").textContent = figures;
  if (!sampled) return;
  whisker.style.left = cssPercent(Math.max(0, sampled.probability - sampled.std));
  whisker.style.right = cssPercent(Math.max(0, 1 - sampled.probability - sampled.std));
}

function showSpreadLegend({ reply, error }) {
  byId("spread-legend").hidden = !reply;
  if (reply) setText("spread-note", `Mean ± standard deviation of ${reply.samples} dropout samples`);
  byId("spread-problem").hidden = !error;
  setText("spread-problem-text", error ? `No dropout spread. ${error.message}` : "");
}

function showFacts({ reply, milliseconds }) {
  setText("fact-model", reply.model);
  setText("fact-version", reply.version);
  setText("fact-device", `${reply.device.toUpperCase()} · ${reply.precision}`);
  setText("fact-crops", String(reply.crops));
  setText("fact-time", `${Math.round(milliseconds).toLocaleString("en")} ms`);
}
