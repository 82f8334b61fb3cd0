// Takes a photo with a phone's camera app, or with a webcam in a dialog.

import { byId } from "./dom.js";

const PROBLEMS = {
  NotAllowedError: "The browser was not allowed to use the camera.",
  NotFoundError: "No camera was found.",
};

export function offerCamera(onFiles, onProblem) {
  const isHandheld = matchMedia("(pointer: coarse)").matches;
  const [dialog, video] = [byId("camera"), byId("viewfinder")];
  const report = (error) => onProblem(PROBLEMS[error.name] ?? "The camera did not start. Is another program using it?");
  const open = isHandheld ? () => byId("capture").click() : () => openWebcam(dialog, video).catch(report);

  for (const button of document.querySelectorAll(".photograph")) {
    button.hidden = !isHandheld && !navigator.mediaDevices; // a webcam needs HTTPS or localhost
    button.addEventListener("click", open);
  }
  byId("shutter").addEventListener("click", async () => {
    if (!video.videoWidth) return;
    const photo = snapshot(video);
    dialog.close();
    onFiles([await photo]);
  });
  byId("close-camera").addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => turnOff(video));
}

async function openWebcam(dialog, video) {
  const stream = await navigator.mediaDevices.getUserMedia({ video: { width: 1280 } });
  turnOff(video); // a double click opens two streams
  video.srcObject = stream;
  dialog.showModal();
}

function turnOff(video) {
  for (const track of video.srcObject?.getTracks() ?? []) track.stop();
  video.srcObject = null;
}

async function snapshot(video) {
  const canvas = document.createElement("canvas");
  canvas.width = video.videoWidth;
  canvas.height = video.videoHeight;
  canvas.getContext("2d").drawImage(video, 0, 0);
  const blob = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.92));
  return new File([blob], "photo.jpg", { type: blob.type });
}
