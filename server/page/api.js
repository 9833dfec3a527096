// Talks to the server.

// A proxy or Ray may put the page under a prefix, and its address may lack the last slash.
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");

let apiKey = "";

class ServerError extends Error {
  constructor(status, {message, param, code} = {}) {
    super(message ?? `The server answered with status ${status}.`);
    Object.assign(this, {status, param, code});
  }
}

class ConnectionError extends Error {}

function asConnectionError(error) {
  throw error.name === "AbortError" ? error : new ConnectionError();
}

async function call(path, options = {}) {
  const headers = {"Content-Type": "application/json"};
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(ROOT + path, {...options, headers}).catch(asConnectionError);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ServerError(response.status, body?.error);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const {value, done} = await reader.read().catch(asConnectionError);
    if (done) throw new ConnectionError();
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter(event => event.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServerError(response.status, chunk.error);
      yield chunk;
    }
  }
}
