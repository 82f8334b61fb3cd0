// The picture, with its crops and heat map laid over it.

import { byId, cssPercent, element, setText, whenChanged } from "./dom.js";
import { cropBoxes, isCentredIn, sizeAround } from "./geometry.js";
import { paintHeatmap } from "./heatmap.js";

const paint = whenChanged(paintHeatmap);

/** `answer` and `explanation` are outcomes, or undefined while they are awaited. */
export function showPicture({ file, preview }, crops, answer, explanation) {
  const heat = explanation?.result;
  const size = preview ?? (heat && sizeAround(heat.box));
  const misread = Boolean(preview && heat && !isCentredIn(heat.box, preview));
  const canOverlay = Boolean(size) && !misread && !answer?.error;

  showPreview(preview, file.name);
  byId("frame").hidden = !size;
  if (size) byId("frame").style.setProperty("--ratio", size.width / size.height);
  setText("stage-note", preview === null ? withoutPreview(answer) : "");
  byId("layers").hidden = Boolean(answer?.error) || misread;

  const showsOutlines = canOverlay && byId("show-outlines").checked;
  byId("outlines").hidden = !showsOutlines;
  if (showsOutlines) showOutlines(size.width, size.height, crops);

  const showsHeat = canOverlay && Boolean(heat) && byId("show-heatmap").checked;
  byId("heatmap").hidden = byId("heat-legend").hidden = !showsHeat;
  if (showsHeat) {
    paint(byId("heatmap"), heat.heatmap);
    place(byId("heatmap"), heat.box, size);
    byId("heatmap").setAttribute("aria-label", `Heat map for ${heat.explained}`);
  }

  const caption = [
    misread && "The browser turns this picture differently from the server, so the overlays would not line up.",
    showsHeat && heatInWords(heat),
    explanation?.error && `No heat map. ${explanation.error.message}`,
    showsOutlines && (crops === 10 ? "Five crops and their mirror images make ten." : "It sees only the centre crop."),
  ];
  setText("caption", caption.filter(Boolean).join(" "));
}

const showPreview = whenChanged((preview, name) => {
  for (const image of [byId("preview"), byId("backdrop")]) {
    image.hidden = !preview;
    if (preview) image.src = preview.url;
  }
  byId("preview").alt = name;
});

const showOutlines = whenChanged((width, height, crops) => {
  const size = { width, height };
  byId("outlines").replaceChildren(...cropBoxes(size, crops).map((box) => place(element("i"), box, size)));
  byId("outlines").setAttribute("aria-label", crops === 10 ? "The ten crops" : "The centre crop");
});

function place(overlay, [left, top, right, bottom], { width, height }) {
  overlay.style.left = cssPercent(left / width);
  overlay.style.top = cssPercent(top / height);
  overlay.style.width = cssPercent((right - left) / width);
  overlay.style.height = cssPercent((bottom - top) / height);
  return overlay;
}

function withoutPreview(answer) {
  return answer?.result ? "This browser cannot show the file, but the server read it." : "No preview";
}

function heatInWords({ heatmap, explained }) {
  const anyHeat = heatmap.flat().some((heat) => heat > 0);
  return anyHeat ? `The glow is the evidence for “${explained}”.` : `No one part speaks for “${explained}”.`;
}
