// The strip of thumbnails, each with a one-word verdict.

import { byId, element } from "./dom.js";
import { inOneLine } from "./verdict.js";

const tiles = new Map();

export function showGallery(uploads, selected, verdictOf, onSelect) {
  const kept = new Set(uploads);
  for (const [upload, tile] of tiles) {
    if (kept.has(upload)) continue;
    tile.parentElement.remove();
    tiles.delete(upload);
  }
  for (const upload of uploads) {
    if (!tiles.has(upload)) addTile(upload, onSelect);
    updateTile(tiles.get(upload), upload, verdictOf(upload), upload === selected);
  }
}

function addTile(upload, onSelect) {
  const extension = /\.(\w{1,4})$/.exec(upload.file.name)?.[1] ?? "file";
  const tile = element("button", "tile", element("span", "thumbnail", extension), element("span", "label"));
  tile.addEventListener("click", () => onSelect(upload));
  byId("gallery").append(element("li", "", tile));
  tiles.set(upload, tile);
}

function updateTile(tile, { file, preview }, verdict, isSelected) {
  const [thumbnail, label] = tile.children;
  if (preview?.url && !thumbnail.firstElementChild) {
    const attributes = { loading: "lazy", draggable: false, alt: "", src: preview.url };
    thumbnail.replaceChildren(Object.assign(new Image(), attributes));
  }
  if (label.textContent !== verdict.tag) label.textContent = verdict.tag;
  tile.dataset.kind = verdict.kind;
  tile.title = tile.ariaLabel = `${file.name}: ${inOneLine(verdict)}`;
  if (isSelected && tile.getAttribute("aria-current") !== "true") scrollTo(tile.parentElement);
  tile.setAttribute("aria-current", isSelected);
}

/** Scrolls only the strip. `scrollIntoView` would also scroll the page away from the image. */
function scrollTo(item) {
  const strip = byId("gallery");
  strip.scrollLeft = item.offsetLeft - (strip.clientWidth - item.offsetWidth) / 2;
}
