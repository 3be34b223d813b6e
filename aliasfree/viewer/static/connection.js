// Requests to the server. Each needs the token, which is derived again if the server restarts; see access.py.

let token = new URLSearchParams(location.search).get("token");
let key;
const pageId = Math.random().toString(36).slice(2);

export class ConnectionError extends Error {}

async function renewToken() {
  const { nonce } = await (await fetch("api/nonce")).json();
  const hmacKey = await crypto.subtle.importKey("raw", key, { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  const digest = new Uint8Array(await crypto.subtle.sign("HMAC", hmacKey, new TextEncoder().encode(nonce)));
  token = Array.from(digest.slice(0, 24), (byte) => byte.toString(16).padStart(2, "0")).join("");
  history.replaceState(null, "", `?token=${token}${location.hash}`);
}

// A request supersedes a waiting one that has the same route and `channel`.
export async function sendRequest(route, body, channel = "") {
  const options = body && { method: "POST", body: JSON.stringify(body) };
  const send = () => fetch(`api/${route}?token=${token}&page=${pageId}${channel}`, options);
  let response;
  try {
    response = await send();
    if (response.status === 403 && key) response = await renewToken().then(send);
  } catch {
    throw new ConnectionError("The viewer does not respond. Is it still running?");
  }
  if (response.status === 403) throw new ConnectionError(await response.text());
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).error ?? "The viewer failed; see its terminal.");
  return response;
}

export const requestJson = async (...request) => (await sendRequest(...request)).json();

export async function requestSources() {
  const listing = await requestJson("sources");
  key = Uint8Array.from(listing.key.match(/../g), (pair) => parseInt(pair, 16));
  return listing.sources;
}

export async function downloadResponse(route, body, name) {
  const href = URL.createObjectURL(await (await sendRequest(route, body)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
