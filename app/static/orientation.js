// Every browser heeds a JPEG's EXIF orientation, but they differ on PNG and WebP, and the server heeds all three.
// So for those two the tag is read here, and hidden from the browser.

const ORIENTATION_TAG = 0x0112;

/** The orientation, from 1 to 8, that is left to apply after the browser has decoded `blob`. */
export async function takeOrientation(file) {
  try {
    const head = new DataView(await file.slice(0, 12).arrayBuffer());
    const takeExif = nameAt(head, 0) === "\x89PNG" ? fromPng : nameAt(head, 8) === "WEBP" ? fromWebp : null;
    const found = takeExif?.(file, new DataView(await file.arrayBuffer()));
    if (found) return { orientation: orientationIn(found.exif), blob: found.blob };
  } catch {
    // Damaged EXIF is passed over, as it is on the server.
  }
  return { orientation: 1, blob: file };
}

function fromPng(file, bytes) {
  for (let start = 8; start + 12 <= bytes.byteLength; ) {
    const length = bytes.getUint32(start);
    const end = start + 12 + length;
    if (nameAt(bytes, start + 4) === "eXIf") {
      const blob = new Blob([file.slice(0, start), file.slice(end)]);
      return { exif: new DataView(bytes.buffer, start + 8, length), blob };
    }
    start = end;
  }
  return null;
}

function fromWebp(file, bytes) {
  for (let start = 12; start + 8 <= bytes.byteLength; ) {
    const length = bytes.getUint32(start + 4, true);
    if (nameAt(bytes, start) === "EXIF") {
      // Renamed, not cut out, so that the size in the header stays true.
      const blob = new Blob([file.slice(0, start), "JUNK", file.slice(start + 4)]);
      return { exif: new DataView(bytes.buffer, start + 8, length), blob };
    }
    start += 8 + length + (length % 2);
  }
  return null;
}

function orientationIn(exif) {
  const header = nameAt(exif, 0) === "Exif" ? 6 : 0;
  const littleEndian = nameAt(exif, header).startsWith("II");
  const directory = header + exif.getUint32(header + 4, littleEndian);
  for (let entry = 0; entry < exif.getUint16(directory, littleEndian); entry++) {
    const start = directory + 2 + 12 * entry;
    if (exif.getUint16(start, littleEndian) !== ORIENTATION_TAG) continue;
    const orientation = exif.getUint16(start + 8, littleEndian);
    if (orientation >= 1 && orientation <= 8) return orientation;
  }
  return 1;
}

const nameAt = (bytes, start) => String.fromCharCode(...[0, 1, 2, 3].map((step) => bytes.getUint8(start + step)));
