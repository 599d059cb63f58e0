// Calls to the service, with every failure put into plain words. URLs are relative, so a path prefix works.

import { $, FileError } from "./dom.js";

const TIMEOUT_MS = 15_000;
const EVIDENCE_TIMEOUT_MS = 600_000; // a map may take all of the service's deadline, which the page does not know
const SLOW_UPLOAD_BYTES_PER_MS = 100; // a large image gets the time that it needs on a slow link

let key = ""; // kept only for as long as the page is open
let asking = null;

export const needsKey = () => key !== "";

/** GET `path`, or POST `file` to it. Resolves to the reply's JSON. An error has the reply's `status`, if one came. */
export async function call(path, parameters = {}, { file, signal } = {}) {
  const timeoutMs = parameters.view === "evidence" ? EVIDENCE_TIMEOUT_MS : TIMEOUT_MS;
  for (;;) {
    const sentKey = key;
    const { status, json } = await send(withQuery(path, parameters), { file, signal, timeoutMs });
    if (status === 200 && json) return json;
    if (status !== 401 || !json) throw Object.assign(failure(status, json?.error), { status });
    if (key === sentKey) await askForKey();
  }
}

/** Resolves to a file that the service holds. */
export async function download(url, signal) {
  const { status, body } = await send(url, { signal });
  if (status !== 200) throw failure(status);
  return body;
}

/** The command that classifies an image from `source`: a file's name, or a URL. */
export function curlLine(source, parameters) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const curl = needsKey() ? 'curl -H "Authorization: Bearer $BPLAT_API_KEY"' : "curl";
  const target = quote(new URL(withQuery("classify", parameters), location).href);
  if (source instanceof URL) return `curl -s ${quote(source.href)} | ${curl} --data-binary @- ${target}`;
  return `${curl} --data-binary ${quote(`@./${source}`)} ${target}`;
}

function withQuery(path, parameters) {
  const query = new URLSearchParams(parameters).toString();
  return query ? `${path}?${query}` : path;
}

async function send(url, { file, signal, timeoutMs = TIMEOUT_MS }) {
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), timeoutMs + (file?.size ?? 0) / SLOW_UPLOAD_BYTES_PER_MS);
  const request = {
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal: signal ? AbortSignal.any([signal, timeout.signal]) : timeout.signal,
    cache: "no-store",
  };
  if (file) {
    // As a form, since a raw body that starts with "{" would be read as JSON.
    Object.assign(request, { method: "POST", body: new FormData() });
    request.body.set("file", file, "image");
  }
  try {
    const reply = await fetch(url, request);
    const { status, headers } = reply;
    const isJson = headers.get("Content-Type")?.includes("json");
    return isJson ? { status, json: await reply.json() } : { status, body: await reply.blob() };
  } catch {
    if (timeout.signal.aborted) throw new Error("The service did not answer in time.");
    throw new Error("The service cannot be reached. Check that it is running.");
  } finally {
    clearTimeout(timer);
  }
}

/** `detail` is the service's own message. A reply from a proxy has none. */
function failure(status, detail) {
  if (status === 413) {
    const limit = String(detail).match(/limit of (.+)/)?.[1];
    return new FileError(limit ? `This image is too large: the limit is ${limit}.` : "This image is too large.");
  }
  if (status === 429) return new Error("The service is busy. Try again in a moment.");
  if (status === 504) return new Error("The service did not answer in time: it is busy, or the model too slow.");
  if (status > 501) return new Error("The service is not answering. It may be restarting, so try again in a moment.");
  if (typeof detail !== "string") return new Error("The request did not get through to the service.");
  if (status === 400) return new FileError("This image is damaged or incomplete.");
  if (status === 404) return new Error("The service no longer has this model.");
  if (status === 415) return new FileError(`This file is ${detail}.`);
  return new Error(`The service could not answer: ${detail}.`);
}

function askForKey() {
  asking ??= new Promise((resolve) => {
    const form = $("#key");
    const input = $("input", form);
    $("span", form).textContent = key ? "That API key was refused. Try another." : "This service needs an API key.";
    form.hidden = false;
    input.value = "";
    input.focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      key = input.value.trim().replace(/[^!-~]/g, "?"); // a header cannot carry anything else
      form.hidden = true;
      asking = null;
      resolve();
    };
  });
  return asking;
}
