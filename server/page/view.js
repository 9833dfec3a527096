// Puts text on the page. Text from the model, the server or the user enters only as text nodes, never as markup.

const element = id => document.getElementById(id);
const show = (id, text) => { element(id).textContent = text; };

function create(tag, text, className = "") {
  return Object.assign(document.createElement(tag), {textContent: text, className});
}

// A block between fences, of which the last may not have come yet, or a span between backticks.
const CODE = /\n{0,2}^[ \t]*(`{3,})[^`\n]*\n([^]*?)(?:^[ \t]*\1`*[ \t]*$\n{0,2}|(?![^]))|`([^`\n]+)`/gm;

function* piecesOf(text) {
  let end = 0;
  for (const match of text.matchAll(CODE)) {
    const [whole, , block, inline] = match;
    yield ["span", text.slice(end, match.index)];
    yield inline ? ["code", inline] : ["pre", block];
    end = match.index + whole.length;
  }
  yield ["span", text.slice(end)];
}

// Shows text with its code in monospace. What is there already stays, so that a selection outlasts the stream.
function render(parent, text) {
  const pieces = [...piecesOf(text)];
  pieces.forEach(([tag, content], index) => {
    const shown = parent.children[index];
    if (!shown) parent.append(create(tag, content));
    else if (shown.localName !== tag || !content.startsWith(shown.textContent)) shown.replaceWith(create(tag, content));
    else if (content !== shown.textContent) shown.append(content.slice(shown.textContent.length));
  });
  while (parent.children.length > pieces.length) parent.lastChild.remove();
}

// Makes a change, and keeps the end of the conversation in sight unless the user has scrolled away from it.
function following(change) {
  const view = element("view");
  const wasAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (wasAtEnd) view.scrollTop = view.scrollHeight;
}

function addEntry(kind, text = "") {
  const entry = create("div", "", kind);
  render(entry, text);
  following(() => element("conversation").append(entry));
  return entry;
}

// The second click of a double click is not a second wish.
function onClick(button, action) {
  button.onclick = event => {
    if (event.detail < 2 && button.ariaDisabled !== "true") action();
  };
}

// Focus is moved only if the control that has it is about to vanish.
function rescueFocusFrom(id) {
  if (element(id).contains(document.activeElement)) element("message").focus();
}

// `remedies` maps the label of a button to what it does.
function showProblem(text, remedies = {}) {
  rescueFocusFrom("remedies");
  const buttons = Object.entries(remedies).map(([label, action]) => {
    const button = create("button", label);
    onClick(button, action);
    return button;
  });
  following(() => {
    show("problem", text);
    element("remedies").replaceChildren(...buttons);
  });
}
