// Talking to the server. Paths are relative to the page, so a proxy may put it under any prefix.

const STATUS_WORDS = {
  413: "The picture is larger than the server, or a proxy in front of it, accepts.",
  502: "The proxy could not reach the server.",
  503: "The server is not available at the moment.",
  504: "The server took too long to answer.",
};

export class Refusal extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

let apiKey = "";

export const hasKey = () => apiKey !== "";

export function useKey(key) {
  // A header is bytes, one to a character, and the server compares them with the key's UTF-8.
  apiKey = String.fromCharCode(...new TextEncoder().encode(key));
}

export const pathOf = (route, options) => `v1/${route}?${new URLSearchParams(options)}`;

export const listModels = async () => (await request("v1/models")).models;

export async function sendPicture(path, file, signal) {
  const body = new FormData();
  body.append("file", file);
  try {
    return await request(path, { method: "POST", body, signal });
  } catch (error) {
    if (error.code === "unreachable") await requireReadable(file);
    throw error;
  }
}

async function request(path, options) {
  const headers = hasKey() ? { Authorization: `Bearer ${apiKey}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Refusal("unreachable", "The server could not be reached. Check that it is still running.");
  });
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  if (typeof reply?.detail === "string") throw new Refusal(reply.code, asSentence(reply.detail));
  const words = STATUS_WORDS[response.status] ?? "The reply was not one that this page understands.";
  throw new Refusal("unexpected_reply", `${words} (HTTP ${response.status})`);
}

/** `fetch` fails in the same way for a dead server and for a file that it cannot read. */
async function requireReadable(file) {
  try {
    await file.stream().getReader().read();
  } catch {
    throw new Refusal("unreadable_image", "The browser cannot read this. It is a folder, or a file that has moved.");
  }
}

const asSentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
