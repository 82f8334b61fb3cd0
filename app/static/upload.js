// One image that the user gave, and all that the server has said of it.

import { fetchPreview, fetchResult, PREVIEW_PATH } from "./api.js";

export class Upload {
  /** The label chosen for the heat map, if not the likeliest. */
  chosenLabel;
  // Each outcome is filed under its own request, so a late reply cannot take the place of a newer one.
  #requests = new Map();
  #discarding = new AbortController();

  constructor(file) {
    this.file = file;
    this.fileUrl = URL.createObjectURL(file);
  }

  get preview() {
    return this.outcome(PREVIEW_PATH);
  }

  wasAsked(path) {
    return this.#requests.has(path);
  }

  /** What `fetchResult` or `fetchPreview` gave, or `{error}`. Undefined until there is either. */
  outcome(path) {
    return this.#requests.get(path)?.outcome;
  }

  async ask(path) {
    const request = {};
    this.#requests.set(path, request);
    const { signal } = this.#discarding;
    const fetching = path === PREVIEW_PATH ? fetchPreview(this.file, signal) : fetchResult(path, this.file, signal);
    request.outcome = await fetching.catch((error) => ({ error }));
    return request.outcome;
  }

  forgetErrors() {
    for (const [path, { outcome }] of this.#requests) if (outcome?.error) this.#requests.delete(path);
  }

  /** Forgets those that are still awaited too. The preview does not depend on the model. */
  forgetResults() {
    for (const path of this.#requests.keys()) if (path !== PREVIEW_PATH) this.#requests.delete(path);
    this.forgetErrors();
  }

  discard() {
    this.#discarding.abort();
    URL.revokeObjectURL(this.fileUrl);
    URL.revokeObjectURL(this.preview?.url);
  }
}
