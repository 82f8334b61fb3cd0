// The page's state. After any change, `update` asks for what is missing and draws what is known.

import { showAnswer } from "./answer.js";
import { hasKey, listModels, pathOf, useKey } from "./api.js";
import { showClasses } from "./classes.js";
import { copyCommand, curlCommand } from "./curl.js";
import { byId, setText } from "./dom.js";
import { showGallery } from "./gallery.js";
import { acceptPictures } from "./intake.js";
import { Picture } from "./picture.js";
import { showPicture } from "./viewer.js";

const MOST_IN_FLIGHT = 3;
// Dropout ranks labels a little differently, so many are asked for to be sure of the five on show.
const DROPOUT_TOP_K = 100;

/** Empty until the server has let us in. */
let models = [];
let pictures = [];
let selected;
let inFlight = 0;

const currentModel = () => models[byId("model").selectedIndex];
const currentCrops = () => Number(document.querySelector("#crops :checked").value);
const predictPath = () => pathOf("predict", { model: currentModel().name, crops: currentCrops() });
const answerOf = (picture) => picture.outcome(predictPath());

/** The requests that follow an answer. Only the picture on show needs them. */
function detailsOf(picture) {
  const predictions = answerOf(picture)?.result?.predictions;
  if (!predictions) return {};
  const { name: model, uncertainty } = currentModel();
  const { label } = predictions.find((guess) => guess.label === picture.chosenLabel) ?? predictions[0];
  const dropoutOptions = { model, crops: currentCrops(), top_k: DROPOUT_TOP_K, seed: 0 };
  return {
    dropoutPath: uncertainty && pathOf("uncertainty", dropoutOptions),
    explainPath: pathOf("explain", { model, label }),
    label,
  };
}

function update() {
  if (!models.length) return;
  if (selected) askForWhatIsMissing();
  draw();
}

function askForWhatIsMissing() {
  const { explainPath, dropoutPath } = detailsOf(selected);
  const predict = predictPath();
  const wanted = [
    ...[predict, explainPath, dropoutPath].filter(Boolean).map((path) => [selected, path]),
    ...pictures.map((picture) => [picture, predict]),
  ];
  for (const [picture, path] of wanted) {
    if (inFlight < MOST_IN_FLIGHT && !picture.wasAsked(path)) ask(picture, path);
  }
}

async function ask(picture, path) {
  inFlight++;
  const { error } = await picture.ask(path);
  inFlight--;
  if (error?.code === "unauthorized" && models.length) askForKey();
  update();
}

function draw() {
  const model = currentModel();
  byId("welcome").hidden = Boolean(selected);
  byId("result").hidden = !selected;
  showClasses(model);
  setText("curl", curlCommand(predictPath(), selected?.file.name ?? "photo.jpg", hasKey()));
  showGallery(pictures, selected, answerOf, select);
  if (!selected) return;
  const answer = answerOf(selected);
  const { dropoutPath, explainPath, label } = detailsOf(selected);
  showPicture(selected, currentCrops(), answer, selected.outcome(explainPath));
  showAnswer({
    filename: selected.file.name,
    model,
    answer,
    dropout: selected.outcome(dropoutPath),
    explainedLabel: byId("show-heatmap").checked ? label : undefined,
    onChooseLabel: chooseLabel,
  });
}

function select(picture) {
  selected = picture;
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
  const added = files.map((file) => new Picture(file));
  for (const picture of added) picture.loadPreview().then(update);
  pictures = [...pictures, ...added];
  notify("");
  select(added[0]);
  if (isFirst) byId("answer").focus({ preventScroll: true }); // the button that had the focus is gone
  scrollTo(0, 0);
}

function clear() {
  for (const picture of pictures) picture.discard();
  pictures = [];
  select(undefined);
  document.querySelector("#welcome .pick").focus();
}

function retry() {
  for (const picture of pictures) picture.forgetErrors();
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
  models = [];
  showScreen("key-form");
  setText("key-error", hasKey() ? "The server did not accept that key." : "");
  byId("key").focus();
  byId("key").select();
}

async function connect() {
  try {
    models = await listModels();
  } catch (error) {
    if (error.code === "unauthorized") return askForKey();
    showScreen("offline");
    return setText("offline-reason", error.message);
  }
  const previous = byId("model").value;
  byId("model").replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === previous)));
  byId("model-choice").hidden = models.length === 1;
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
byId("settings").addEventListener("change", retry);
byId("layers").addEventListener("change", update);
byId("reconnect").addEventListener("click", connect);
byId("retry").addEventListener("click", retry);
byId("clear").addEventListener("click", clear);
byId("copy").addEventListener("click", copyCommand);
acceptPictures(add, notify);
connect();
