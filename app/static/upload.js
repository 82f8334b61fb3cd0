// One uploaded image, and the server's replies about it.

import { fetchPreview, fetchResult, PREVIEW_PATH } from "./api.js";

export class Upload {
  /** The label chosen for the heat map, if not the likeliest. */
  chosenLabel;
  // Outcomes are stored per request, so that a late reply cannot overwrite a newer one.
  #requests = new Map();
  #discarding = new AbortController();

  constructor(file) {
    this.file = file;
    this.fileUrl = URL.createObjectURL(file);
  }

  get preview() {
    return this.outcome(PREVIEW_PATH);
  }

  wasRequested(path) {
    return this.#requests.has(path);
  }

  /** The value of `fetchResult` or `fetchPreview`, or `{error}`. Undefined while the request is pending. */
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

  /** Also drops pending requests. Keeps the preview, which does not depend on the model. */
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
