// Shows the image, with its crop outlines and heat map on top.

import { isBadFile } from "./api.js";
import { byId, cssPercent, element, setText, whenChanged } from "./dom.js";
import { cropBoxes } from "./geometry.js";
import { paintHeatmap } from "./heatmap.js";

const paint = whenChanged(paintHeatmap);

/** `answer` and `explanation` are values of `Upload.outcome`: undefined while the request is pending. */
export function showImage(upload, model, crops, answer, explanation) {
  const { preview } = upload;
  const heat = explanation?.result;
  const canOverlay = Boolean(preview?.url) && !answer?.error;

  showPreview(upload, preview);
  byId("stage").classList.toggle("empty", isBadFile(answer?.error));
  byId("layers").hidden = Boolean(answer?.error);

  const showsOutlines = canOverlay && byId("show-outlines").checked;
  byId("outlines").hidden = !showsOutlines;
  if (showsOutlines) showOutlines(preview, crops, model.preprocessing);

  byId("heatmap-switch").hidden = !model.explain;
  const showsHeat = canOverlay && Boolean(heat) && byId("show-heatmap").checked;
  byId("heatmap").hidden = byId("heat-legend").hidden = !showsHeat;
  if (showsHeat) {
    paint(byId("heatmap"), heat.heatmap);
    place(byId("heatmap"), heat.box, preview);
    byId("heatmap").setAttribute("aria-label", `Heat map for ${heat.explained}`);
  }

  const caption = [
    showsHeat && describeHeatmap(heat),
    showsOutlines && (crops === 10 ? "Five crops and their mirror images make ten." : "It sees only the centre crop."),
  ];
  setText("caption", caption.filter(Boolean).join(" "));

  const problem = answer?.result ? describeProblem(preview, explanation) : "";
  byId("view-problem").hidden = !problem;
  setText("view-problem-text", problem);
}

// Overlays are drawn only on the server's preview, since a browser may orient or colour the file differently.
// Until the preview arrives, the original file is shown, if the browser can open it.
const showPreview = whenChanged(({ file, fileUrl }, preview) => {
  const url = preview?.url;
  byId("original").hidden = Boolean(url);
  byId("frame").hidden = byId("backdrop").hidden = !url;
  if (url) {
    byId("preview").src = byId("backdrop").src = url;
    byId("preview").alt = file.name;
    byId("frame").style.setProperty("--ratio", preview.width / preview.height);
  } else {
    byId("original").style.backgroundImage = `url("${fileUrl}")`;
  }
});

const showOutlines = whenChanged((size, crops, preprocessing) => {
  const boxes = cropBoxes(size, crops, preprocessing);
  byId("outlines").replaceChildren(...boxes.map((box) => place(element("i"), box, size)));
  byId("outlines").setAttribute("aria-label", crops === 10 ? "The ten crops" : "The centre crop");
});

function place(overlay, [left, top, right, bottom], { width, height }) {
  overlay.style.left = cssPercent(left / width);
  overlay.style.top = cssPercent(top / height);
  overlay.style.width = cssPercent((right - left) / width);
  overlay.style.height = cssPercent((bottom - top) / height);
  return overlay;
}

function describeProblem(preview, explanation) {
  if (preview?.error) return `No preview, so no overlays. ${preview.error.message}`;
  return explanation?.error ? `No heat map. ${explanation.error.message}` : "";
}

function describeHeatmap({ heatmap, explained }) {
  const anyHeat = heatmap.flat().some((heat) => heat > 0);
  return anyHeat ? `The glow is what looks most like “${explained}”.` : `No one part looks like “${explained}”.`;
}
