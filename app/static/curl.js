// The curl command for a request.

import { byId, setText } from "./dom.js";

const COPIED_MILLISECONDS = 2000;
let resetTimer;

export function curlCommand(path, filename, needsKey) {
  const url = new URL(path, location.origin + location.pathname).href;
  // The shell fills in the key, so the text is safe to share.
  const authorisation = needsKey ? ['-H "Authorization: Bearer $ALEXSERVE_API_KEY"'] : [];
  const parts = [...authorisation, `-F ${forShell(`file=@${forCurl(filename)}`)}`, forShell(url)];
  return `curl ${parts.join(" \\\n  ")}`;
}

/** In `-F file=@...`, curl treats `;` and `,` as separators unless they are quoted, and `-` as standard input. */
function forCurl(filename) {
  if (filename === "-") return "./-";
  return /^[\w.-]+$/.test(filename) ? filename : `"${filename.replace(/["\\]/g, "\\$&")}"`;
}

const forShell = (word) => (/^[\w.=@/-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

export async function copyCommand() {
  try {
    await navigator.clipboard.writeText(byId("curl").textContent);
    setText("copy", "Copied");
  } catch {
    // The clipboard API is not available over plain HTTP, except on localhost.
    getSelection().selectAllChildren(byId("curl"));
    setText("copy", document.execCommand("copy") ? "Copied" : "Selected");
  }
  clearTimeout(resetTimer); // an earlier click's timer would reset the label too soon
  resetTimer = setTimeout(() => setText("copy", "Copy"), COPIED_MILLISECONDS);
}
