// The monitor page. It polls /v1/monitor, and plots the reply.

import { fetchWindow, hasKey, useKey } from "./api.js";
import { byId, cssPercent, element, setText } from "./dom.js";
import { currentModel, loadModels } from "./models.js";

const POLL_MILLISECONDS = 2000;
const LABELS_SHOWN = 12;
let timer;

async function refresh() {
  let problem;
  try {
    await loadModels();
    const summary = await fetchWindow(currentModel().name);
    if (summary.model === currentModel().name) draw(summary, currentModel());
  } catch (error) {
    problem = error;
  }
  const needsKey = problem?.code === "unauthorized";
  byId("key-form").hidden = !needsKey;
  setText("key-error", needsKey && hasKey() ? "The server did not accept that key." : "");
  byId("notice").hidden = !problem || needsKey;
  setText("notice", problem?.message ?? "");
  byId("window").hidden = Boolean(problem); // old figures would pass for current ones
  clearTimeout(timer);
  if (!needsKey) timer = setTimeout(refresh, POLL_MILLISECONDS);
}

function draw(summary, model) {
  const { images, drift, drift_score: score, drift_history: history, novelty_histogram: histogram } = summary;
  const percent = (share) => (share === null ? "–" : `${(100 * share).toFixed(1)}%`);
  setText("identity", `${summary.model}, version ${summary.version}`);
  setText("status", statusOf(summary, model));
  byId("status").classList.toggle("drift", drift);
  setText("images", images.toLocaleString("en"));
  setText("unfamiliar", percent(summary.unfamiliar));
  setText("confidence", percent(summary.confidence));
  setText("set-size", summary.set_size?.toFixed(2) ?? "–");
  showLabels(summary.labels);

  for (const card of document.querySelectorAll(".needs-novelty")) card.hidden = score === null;
  if (score === null) return;
  setText("since", new Date(summary.since).toLocaleString());
  showColumns("history", history, 1, `The latest score is ${score.toFixed(2)}`, (value) => value > 1);
  showColumns("histogram", histogram, images / histogram.length, `Counts: ${histogram.join(", ")}`);
}

function statusOf({ images, drift }, { calibrated }) {
  if (images === 0) return "No images yet";
  if (!calibrated) return "This model is not calibrated, so it cannot notice drift";
  return drift ? "The images have drifted" : "No sign of drift";
}

/** Draws a column for each value, and a dashed line at `mark`. */
function showColumns(id, values, mark, description, isAlarming = () => false) {
  const top = Math.max(1.5 * mark, ...values);
  const columns = values.map((value) => {
    const column = element("i", isAlarming(value) ? "alarming" : "");
    column.style.height = cssPercent(Math.max(0, value) / top);
    return column;
  });
  byId(id).replaceChildren(...columns);
  byId(id).style.setProperty("--mark", cssPercent(mark / top));
  byId(id).setAttribute("aria-label", description);
}

function showLabels(counts) {
  // An object puts keys such as "7" first, whatever order they came in.
  const commonest = Object.entries(counts).sort(([, a], [, b]) => b - a).slice(0, LABELS_SHOWN);
  const rows = commonest.map(([label, count]) => {
    const bar = element("i");
    bar.style.width = cssPercent(count / commonest[0][1]);
    return element("li", "", element("span", "label", label), bar, element("span", "count", count));
  });
  byId("labels").replaceChildren(...rows);
  byId("label-counts").hidden = rows.length === 0;
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  refresh();
});
byId("model").addEventListener("change", refresh);
refresh();
