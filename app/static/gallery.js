// The strip of all the pictures, each with its likeliest label.

import { byId, element } from "./dom.js";

const tiles = new Map();

export function showGallery(pictures, selected, answerOf, onSelect) {
  const kept = new Set(pictures);
  for (const [picture, tile] of tiles) {
    if (kept.has(picture)) continue;
    tile.parentElement.remove();
    tiles.delete(picture);
  }
  for (const picture of pictures) {
    if (!tiles.has(picture)) addTile(picture, onSelect);
    updateTile(tiles.get(picture), picture, answerOf(picture), picture === selected);
  }
}

function addTile(picture, onSelect) {
  const extension = /\.(\w{1,4})$/.exec(picture.file.name)?.[1] ?? "file";
  const tile = element("button", "tile", element("span", "thumbnail", extension), element("span", "label"));
  tile.title = picture.file.name;
  tile.addEventListener("click", () => onSelect(picture));
  byId("gallery").append(element("li", "", tile));
  tiles.set(picture, tile);
}

function updateTile(tile, { file, preview }, answer, isSelected) {
  const [thumbnail, label] = tile.children;
  if (preview && !thumbnail.firstElementChild) {
    const attributes = { loading: "lazy", draggable: false, alt: "", src: preview.url };
    thumbnail.replaceChildren(Object.assign(new Image(), attributes));
  }
  const words = answer?.error ? "error" : (answer?.result.predictions[0].label ?? "…");
  if (label.textContent !== words) label.textContent = words;
  label.classList.toggle("error", Boolean(answer?.error));
  tile.setAttribute("aria-label", `${file.name}: ${words}`);
  if (isSelected && tile.getAttribute("aria-current") !== "true") scrollTo(tile.parentElement);
  tile.setAttribute("aria-current", isSelected);
}

/** Sideways only: `scrollIntoView` would also move the page away from the picture. */
function scrollTo(item) {
  const strip = byId("gallery");
  strip.scrollLeft = item.offsetLeft - (strip.clientWidth - item.offsetWidth) / 2;
}
