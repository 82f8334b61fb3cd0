// Requests to the server. Paths are relative to the page, so that it works under any proxy prefix.

const TIMEOUT_SECONDS = 15;
const STATUS_MESSAGES = {
  413: "The image is larger than the server, or a proxy in front of it, accepts.",
  502: "The proxy could not reach the server.",
  503: "The server is not available at the moment.",
  504: "The server took too long to answer.",
};

export class RequestError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** True if the file itself is at fault, so that a retry would not help. */
export const isBadFile = (error) => ["unreadable_image", "too_large"].includes(error?.code);

let apiKey = "";

export const hasKey = () => apiKey !== "";

export function useKey(key) {
  // Headers take one byte per character, and the server expects the key in UTF-8.
  apiKey = String.fromCharCode(...new TextEncoder().encode(key));
}

export const PREVIEW_PATH = "v1/preview";

export const pathOf = (route, options) => `v1/${route}?${new URLSearchParams(options)}`;

export const listModels = async () => (await jsonOf(await send("GET", "v1/models"))).models;

export const fetchWindow = async (model) => jsonOf(await send("GET", pathOf("monitor", { model })));

/** Returns `{reply, result, milliseconds}`. */
export async function fetchResult(path, file, signal) {
  const start = performance.now();
  const reply = await jsonOf(await sendImage(path, file, signal));
  return { reply, result: reply.results[0], milliseconds: performance.now() - start };
}

/** Returns `{url, width, height}`: a small copy of the image as the server decodes it, and its full upright size. */
export async function fetchPreview(file, signal) {
  const request = await sendImage(PREVIEW_PATH, file, signal);
  const [width, height] = ["Width", "Height"].map((side) => Number(request.getResponseHeader(`X-Image-${side}`)));
  if (!width || !height) throw unexpectedReply(request);
  return { url: URL.createObjectURL(request.response), width, height };
}

async function sendImage(path, file, signal) {
  const body = new FormData();
  body.append("file", file);
  try {
    return await send("POST", path, body, signal);
  } catch (error) {
    if (error.code === "unreachable") await requireReadable(file);
    throw error;
  }
}

async function send(method, path, body, signal) {
  const request = new XMLHttpRequest(); // unlike `fetch`, it can tell a slow upload from a hung server
  request.open(method, path);
  request.responseType = "blob";
  if (hasKey()) request.setRequestHeader("Authorization", `Bearer ${apiKey}`);
  signal?.addEventListener("abort", () => request.abort());
  await complete(request, body);
  if (request.status === 200) return request;
  const { code, detail } = await jsonOf(request);
  throw typeof detail === "string" ? new RequestError(code, asSentence(detail)) : unexpectedReply(request);
}

/** Sends the request, and times out if no bytes move in either direction for too long. */
function complete(request, body) {
  let timer;
  return new Promise((resolve, reject) => {
    const giveUp = () => {
      reject(new RequestError("timeout", `The server has sent nothing for ${TIMEOUT_SECONDS} seconds.`));
      request.abort();
    };
    const restartTimer = () => {
      clearTimeout(timer);
      timer = setTimeout(giveUp, 1000 * TIMEOUT_SECONDS);
    };
    request.onloadstart = request.onprogress = request.upload.onprogress = restartTimer;
    request.onload = resolve;
    request.onerror = request.onabort = () =>
      reject(new RequestError("unreachable", "The server could not be reached. Check that it is still running."));
    request.send(body);
  }).finally(() => clearTimeout(timer));
}

async function jsonOf(request) {
  const reply = await new Response(request.response).json().catch(() => null);
  if (!reply) throw unexpectedReply(request);
  return reply;
}

function unexpectedReply({ status }) {
  const words = STATUS_MESSAGES[status] ?? "The reply was not one that this page understands.";
  return new RequestError("unexpected_reply", `${words} (HTTP ${status})`);
}

/** A dead server and an unreadable file give the same network error, so check the file to tell them apart. */
async function requireReadable(file) {
  try {
    await file.stream().getReader().read();
  } catch {
    throw new RequestError("unreadable_image", "The browser cannot read this. It is a folder, or a file that has moved.");
  }
}

const asSentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
