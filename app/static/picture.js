// One picture, and all that the server has said of it.

import { sendPicture } from "./api.js";
import { makePreview } from "./preview.js";

export class Picture {
  /** Undefined until it is made, and null where the browser cannot show the file. */
  preview;
  /** The label chosen for the heat map, if not the likeliest. */
  chosenLabel;
  // Each outcome is filed under its own request, so a late reply cannot take the place of a newer one.
  #outcomes = new Map();
  #discarding = new AbortController();

  constructor(file) {
    this.file = file;
  }

  async loadPreview() {
    this.preview = await makePreview(this.file, this.#discarding.signal);
  }

  wasAsked(path) {
    return this.#outcomes.has(path);
  }

  /** `{reply, result, milliseconds}` or `{error}`, and undefined until there is either. */
  outcome(path) {
    return this.#outcomes.get(path);
  }

  async ask(path) {
    this.#outcomes.set(path, undefined);
    const start = performance.now();
    try {
      const reply = await sendPicture(path, this.file, this.#discarding.signal);
      this.#outcomes.set(path, { reply, result: reply.results[0], milliseconds: performance.now() - start });
    } catch (error) {
      this.#outcomes.set(path, { error });
    }
    return this.outcome(path);
  }

  forgetErrors() {
    for (const [path, outcome] of this.#outcomes) if (outcome?.error) this.#outcomes.delete(path);
  }

  discard() {
    this.#discarding.abort();
    if (this.preview) URL.revokeObjectURL(this.preview.url);
  }
}
