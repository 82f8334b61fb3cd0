// The page's state. After any change, `update` requests whatever is missing and redraws the page.

import { showAnswer } from "./answer.js";
import { hasKey, isBadFile, pathOf, PREVIEW_PATH, useKey } from "./api.js";
import { showClasses } from "./classes.js";
import { copyCommand, curlCommand } from "./curl.js";
import { byId, setText } from "./dom.js";
import { showGallery } from "./gallery.js";
import { acceptImages } from "./intake.js";
import { currentModel, loadModels } from "./models.js";
import { Upload } from "./upload.js";
import { verdictOn } from "./verdict.js";
import { showImage } from "./viewer.js";

// Browsers allow six connections per host. The selected image may use more of them, so it never waits for the others.
const MAX_IN_FLIGHT = { selected: 5, others: 2 };
// Dropout ranks labels slightly differently, so request enough of them to include the five that are shown.
const DROPOUT_TOP_K = 100;

let uploads = [];
let selected;
let inFlight = 0;
let isCheckingModels = false;

const isConnected = () => !byId("workspace").hidden;
const currentCrops = () => Number(document.querySelector("#crops :checked").value);
const predictPath = () => pathOf("predict", { model: currentModel().name, crops: currentCrops() });

/** The follow-up requests for an answer: dropout and the heat map. Only the selected image needs them. */
function detailsOf(upload) {
  const predictions = upload.outcome(predictPath())?.result?.predictions;
  if (!predictions) return {};
  const { name: model, uncertainty, explain } = currentModel();
  const { label } = predictions.find((guess) => guess.label === upload.chosenLabel) ?? predictions[0];
  const dropoutOptions = { model, crops: currentCrops(), top_k: DROPOUT_TOP_K, seed: 0 };
  return {
    dropoutPath: uncertainty && pathOf("uncertainty", dropoutOptions),
    explainPath: explain && pathOf("explain", { model, label }),
    label,
  };
}

function update() {
  if (!isConnected()) return;
  if (selected) requestMissing();
  draw();
}

function requestMissing() {
  const { explainPath, dropoutPath } = detailsOf(selected);
  const basics = [predictPath(), PREVIEW_PATH];
  const askFor = (upload, paths, limit) => {
    for (const path of paths) if (path && inFlight < limit && !upload.wasRequested(path)) ask(upload, path);
  };
  askFor(selected, [...basics, explainPath, dropoutPath], MAX_IN_FLIGHT.selected);
  for (const upload of uploads) askFor(upload, basics, MAX_IN_FLIGHT.others);
}

async function ask(upload, path) {
  inFlight++;
  const { error } = await upload.ask(path);
  inFlight--;
  if (error?.code === "unauthorized" && isConnected()) askForKey();
  else if (error && !isBadFile(error)) checkModels();
  update();
}

function draw() {
  const model = currentModel();
  const predict = predictPath();
  const verdictOf = (upload) => verdictOn(upload.outcome(predict), model.labels);
  byId("welcome").hidden = Boolean(selected);
  byId("result").hidden = !selected;
  byId("welcome-heatmap").hidden = !model.explain;
  showClasses(model);
  setText("curl", curlCommand(predict, selected?.file.name ?? "photo.jpg", hasKey()));
  showGallery(uploads, selected, verdictOf, select);
  if (!selected) return;
  const answer = selected.outcome(predict);
  const { dropoutPath, explainPath, label } = detailsOf(selected);
  showImage(selected, model, currentCrops(), answer, selected.outcome(explainPath));
  showAnswer({
    filename: selected.file.name,
    verdict: verdictOf(selected),
    answer,
    model,
    dropout: selected.outcome(dropoutPath),
    explainedLabel: model.explain && byId("show-heatmap").checked ? label : undefined,
    onChooseLabel: chooseLabel,
  });
}

function select(upload) {
  selected = upload;
  update();
}

function chooseLabel(label) {
  selected.chosenLabel = label;
  selected.forgetErrors();
  byId("show-heatmap").checked = true;
  update();
}

function add(files) {
  const isFirst = !selected;
  const added = files.map((file) => new Upload(file));
  uploads = [...uploads, ...added];
  notify("");
  select(added[0]);
  checkModels();
  if (isFirst) focusOnAnswer();
  scrollTo(0, 0);
}

/** Call this when the focused button has been hidden. */
const focusOnAnswer = () => byId("headline").focus({ preventScroll: true });

function clear() {
  for (const upload of uploads) upload.discard();
  uploads = [];
  notify("");
  select(undefined);
  document.querySelector("#welcome .pick").focus();
}

function retry() {
  for (const upload of uploads) upload.forgetErrors();
  update();
}

function notify(problem) {
  byId("notice").hidden = !problem;
  setText("notice", problem);
}

function showScreen(shown) {
  for (const id of ["key-form", "offline", "workspace"]) byId(id).hidden = id !== shown;
  byId("settings").hidden = shown !== "workspace";
}

function askForKey() {
  showScreen("key-form");
  setText("key-error", hasKey() ? "The server did not accept that key." : "");
  byId("key").focus();
  byId("key").select();
}

async function refreshModels() {
  if (!(await loadModels())) return;
  for (const upload of uploads) upload.forgetResults();
  notify(`The server's models have changed. The answers are now from “${currentModel().name}”.`);
  update();
}

/** The server may have rolled out other models. Errors are ignored: the image's own request reports them. */
async function checkModels() {
  if (isCheckingModels || !isConnected()) return;
  isCheckingModels = true;
  await refreshModels().catch(() => {});
  isCheckingModels = false;
}

async function connect() {
  const isFirst = !currentModel();
  try {
    await refreshModels();
  } catch (error) {
    if (error.code === "unauthorized") return askForKey();
    showScreen("offline");
    return setText("offline-reason", error.message);
  }
  if (isFirst) document.querySelector(`#crops [value="${currentModel().crops}"]`).checked = true;
  byId("key").value = "";
  showScreen("workspace");
  retry();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setText("key-error", "");
  useKey(byId("key").value.trim());
  connect();
});
byId("settings").addEventListener("change", () => {
  notify("");
  retry();
  checkModels();
});
for (const button of document.querySelectorAll(".retry")) {
  button.addEventListener("click", () => {
    retry();
    checkModels();
    focusOnAnswer();
  });
}
byId("layers").addEventListener("change", update);
byId("reconnect").addEventListener("click", connect);
byId("clear").addEventListener("click", clear);
byId("copy").addEventListener("click", copyCommand);
acceptImages(add, notify);
connect();
