// The ways to add an image: file picker, drop, paste, camera, or the sample.

import { offerCamera } from "./camera.js";
import { byId } from "./dom.js";

export function acceptImages(onFiles, onProblem) {
  for (const button of document.querySelectorAll(".pick")) {
    button.addEventListener("click", () => byId("files").click());
  }
  for (const input of [byId("files"), byId("capture")]) {
    input.addEventListener("change", () => {
      if (input.files.length) onFiles([...input.files]);
      input.value = ""; // otherwise choosing the same file again would fire no event
    });
  }
  const takeFrom = (event, transfer) => {
    if (transfer.files.length) onFiles([...transfer.files]);
    else if (event.target instanceof HTMLInputElement) return;
    else onProblem("That was text or a link, not an image. Copy the image itself, or save it and choose the file.");
    event.preventDefault();
  };
  document.addEventListener("paste", (event) => takeFrom(event, event.clipboardData));
  document.addEventListener("drop", (event) => takeFrom(event, event.dataTransfer));
  document.addEventListener("dragover", (event) => event.preventDefault());
  showDropOverlay();
  offerCamera(onFiles, onProblem);
  byId("sample").addEventListener("click", () =>
    sample().then((file) => onFiles([file]), () => onProblem("The drawing could not be fetched from the server.")),
  );
}

function showDropOverlay() {
  let depth = 0; // each element under the pointer sends its own enter and leave
  const setDepth = (event, value) => {
    depth = Math.max(0, value);
    byId("drop-veil").hidden = depth === 0 || !event.dataTransfer.types.includes("Files");
  };
  document.addEventListener("dragenter", (event) => setDepth(event, depth + 1));
  document.addEventListener("dragleave", (event) => setDepth(event, depth - 1));
  document.addEventListener("drop", (event) => setDepth(event, 0));
}

async function sample() {
  const response = await fetch("static/sample.jpg");
  if (!response.ok) throw new Error(response.statusText);
  return new File([await response.blob()], "sample.jpg", { type: "image/jpeg" });
}
