// The conversation: sends a message, streams the reply, and says what to do if that fails.

let exchanges = [];  // those that the model is shown
let running = null;  // the AbortController of the reply under way

// A message and its reply, with their entries on the page.
class Exchange {
  reply = "";
  #reasoning = "";
  #notes = [];
  #thoughts = null;

  constructor(message) {
    this.message = message;
    this.asked = message ? addEntry("user", message) : null;
    this.answer = addEntry("assistant");
    this.waiting = addEntry("waiting", "Waiting for the first token…");
    element("view").scrollTop = element("view").scrollHeight;
  }

  extend(text, reasoning) {
    following(() => {
      if (reasoning) {
        if (!this.#thoughts) this.answer.before(this.#thoughts = create("div", "", "note"));
        render(this.#thoughts, this.#reasoning += reasoning);
      }
      if (text) render(this.answer, this.reply += text);
      if (text || reasoning) this.waiting.remove();
    });
  }

  addNote(text) {
    this.#notes.push(addEntry("note", text));
  }

  remove() {
    for (const entry of [this.asked, this.#thoughts, this.answer, ...this.#notes]) entry?.remove();
    exchanges = exchanges.filter(each => each !== this);
  }
}

function setting(id) {
  return element(id).value === "" ? undefined : Number(element(id).value);
}

function chatRequest(message) {
  const system = element("system").value.trim();
  const history = exchanges.filter(each => each.message).flatMap(each => [
    {role: "user", content: each.message},
    {role: "assistant", content: each.reply},
  ]);
  const messages = [...(system ? [{role: "system", content: system}] : []), ...history, {role: "user", content: message}];
  return ["v1/chat/completions", {messages, max_tokens: setting("max-tokens")}];
}

// With no message, the last text is continued further.
function completionRequest(message) {
  const lastText = exchanges.slice(Math.max(exchanges.findLastIndex(each => each.message), 0));
  const prompt = message || lastText.map(each => each.message + each.reply).join("");
  return ["v1/completions", {prompt, max_tokens: setting("max-tokens") ?? continuationTokens()}];
}

async function streamReply(exchange, signal) {
  const countTokens = timeReply();
  if (!model) await loadModels();
  const [path, fields] = (model?.chats === false ? completionRequest : chatRequest)(exchange.message);
  const body = JSON.stringify({
    ...fields,
    model: generators.length > 1 ? model.name : undefined,
    temperature: setting("temperature"),
    stream: true,
    return_token_ids: true,  // a chunk may hold several tokens, and the speed counts tokens
  });
  for await (const {choices: [choice]} of chunksOf(await call(path, {method: "POST", body, signal}))) {
    if (!choice) continue;
    exchange.extend(choice.text ?? choice.delta.content, choice.delta?.reasoning_content);
    if (choice.token_ids?.length) countTokens(choice.token_ids.length);
    if (choice.finish_reason === "length") exchange.addNote(whyItStopped(fields));
  }
}

function whyItStopped({prompt, max_tokens: limit}) {
  if (prompt) return "Send an empty box to go on.";
  if (limit) return `The reply stopped at ${limit} tokens, the limit in Settings.`;
  return "The reply stopped because the conversation fills the model's context.";
}

function setRunning(controller) {
  running = controller;
  // Not `disabled`, which would take the focus from a button that has it.
  element("send").ariaDisabled = element("clear").ariaDisabled = controller !== null;
  element("stop").ariaDisabled = controller === null;
}

async function ask(message) {
  showProblem("");
  const exchange = new Exchange(message);
  setRunning(new AbortController());
  const error = await streamReply(exchange, running.signal).catch(error => error);
  exchange.waiting.remove();
  setRunning(null);
  if (error && !exchange.reply) {
    // Nothing came of it, so the message goes back in the box, ahead of whatever has been typed since.
    exchange.remove();
    element("message").value = [message, element("message").value].filter(Boolean).join("\n");
  } else {
    exchanges.push(exchange);
  }
  if (error && error.name !== "AbortError") explain(error, exchange);
}

function send() {
  const typed = element("message").value;
  const message = typed.trim() ? typed : "";
  const goesOn = model?.chats === false && exchanges.length > 0;
  if (running || !(message || goesOn)) return;
  if (!element("settings-form").checkValidity()) {
    element("settings").open = true;
    element("settings-form").reportValidity();
    return;
  }
  element("message").value = "";
  ask(message);
}

function newChat() {
  exchanges = [];
  element("conversation").replaceChildren();
  showProblem("");
}

function explain(error, exchange) {
  const kept = exchange.message ? " Your message is still in the box." : "";
  const lost = error instanceof ConnectionError;
  if (exchange.reply) {
    const cause = lost ? "The connection to the server was lost. Check that it is running." : error.message;
    showProblem(`The reply was cut off. ${cause}`, {"Try again": () => { exchange.remove(); ask(exchange.message); }});
  } else if (error.status === 401) {
    askForKey();
    showProblem(`Enter the server's API key, and send again.${kept}`);
  } else if (error.code === "context_length_exceeded") {
    explainFullContext(error, exchange, kept);
  } else {
    const cause = lost ? "The server could not be reached. Start it again if it has stopped." : error.message;
    showProblem(cause + kept, {"Try again": send});
  }
}

function explainFullContext(error, exchange, kept) {
  const hasHistory = model?.chats !== false && exchanges.length > 0;
  if (error.param === "max_tokens") {
    showProblem(`There is no room for a reply that long. Lower Max tokens in Settings.${kept}\n${error.message}`);
  } else if (hasHistory) {
    showProblem(`The conversation has grown too long for the model's context.${kept}`, {
      "Forget the older half and send": () => { forgetOlderHalf(); send(); },
      "Send it in a new chat": () => { newChat(); send(); },
    });
  } else {
    const wayOut = exchange.message ? "Shorten it." : "Send a new one.";
    showProblem(`This text is too long for the model's context. ${wayOut}${kept}\n${error.message}`);
  }
}

function forgetOlderHalf() {
  const forgotten = exchanges.splice(0, Math.ceil(exchanges.length / 2));
  forgotten.at(-1).answer.after(create("div", "The model no longer sees the messages above.", "note"));
}

onClick(element("send"), send);
onClick(element("stop"), () => running.abort());
onClick(element("clear"), newChat);
element("message").onkeydown = event => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    if (!event.repeat) send();
  }
};
