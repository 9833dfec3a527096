// Which model the page talks to, and the key that it may take to find out.

const RETRY_MILLISECONDS = 2000;
const USES = {
  embed: {does: "turns texts into embeddings, for search", path: "v1/embeddings", body: {input: ["A text"]}},
  score: {does: "ranks documents for a query", path: "v1/rerank", body: {query: "A query", documents: ["A text"]}},
};

let generators = [];
let model = null;

// A base model may never stop by itself.
const continuationTokens = () => Math.min(128, Math.ceil(model.contextLength / 4));

async function loadModels() {
  let models;
  try {
    models = await (await call("page/models")).json();
  } catch (error) {
    if (error.status === 401) askForKey();
    else if (error instanceof ServerError) setTimeout(loadModels, RETRY_MILLISECONDS);
    return;  // a server that is down shows in the figures, which call this again when it is back
  }
  if (!element("key-form").hidden) {
    rescueFocusFrom("key-form");
    element("key-form").hidden = true;
    showProblem("");
  }
  generators = models.filter(each => each.task === "generate");
  element("picker").replaceChildren(...generators.map(each => new Option(each.name, each.name)));
  element("picker").hidden = generators.length < 2;
  element("model").hidden = generators.length > 1;
  document.body.classList.toggle("no-chat", !generators.length);
  if (generators.length) {
    useModel(generators.find(each => each.name === model?.name) ?? generators[0]);
  } else {
    show("model", models.map(each => each.name).join(", "));
    render(element("about"), `This server has no model to chat with.\n\n${models.map(usageOf).join("\n")}`);
    showProblem("");
  }
}

function useModel(chosen) {
  if (model && chosen.name !== model.name && element("conversation").firstChild) {
    addEntry("note", `From here on, the model is ${chosen.name}.`);
  }
  model = chosen;
  show("model", model.name);
  element("picker").value = model.name;
  element("system-label").hidden = !model.chats;
  element("max-tokens").placeholder = model.chats ? "no limit" : continuationTokens();
  const baseModel = "This model has no chat template, so it continues the text that you send.";
  render(element("about"), model.chats ? "" : baseModel);
}

function usageOf({name, task}) {
  const {does, path, body} = USES[task];
  const json = JSON.stringify({model: name, ...body}).replaceAll("'", "'\\''");
  const headers = ["Content-Type: application/json", ...(apiKey ? ["Authorization: Bearer KEY"] : [])];
  const command = [`curl ${ROOT}${path}`, ...headers.map(header => `-H '${header}'`), `-d '${json}'`];
  return [`${name} ${does}. Call it like this:`, "```", command.join(" \\\n  "), "```"].join("\n");
}

function askForKey() {
  const isFirstVisit = !model && element("key-form").hidden && !element("message").value;
  element("key-form").hidden = false;
  if (isFirstVisit) element("key").focus();
  if (apiKey) showProblem("That key is wrong. Enter the one that the server was started with.");
}

element("picker").onchange = () => useModel(generators[element("picker").selectedIndex]);
element("key-form").onsubmit = event => {
  event.preventDefault();
  apiKey = element("key").value.trim();
  if (/^[ -~]*$/.test(apiKey)) {
    loadModels();
  } else {  // a browser refuses to send it
    askForKey();
    apiKey = "";
  }
};
watchServer(loadModels);
