// Building blocks of the pages. Whatever they are given becomes text, and never markup.

/** @typedef {Node | string} Content */
/** @typedef {{key: string, cells: Content[]}} Row */

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {Content[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Lets `patch` know an element again after it has moved. @type {(key: string, element: HTMLElement) => HTMLElement} */
export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

/** @param {Node} node */
const identity = (node) => `${node.nodeName} ${node instanceof HTMLElement ? (node.dataset.key ?? "") : ""}`;

/** @param {Node} node */
function isSelected(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

/** @type {(old: Node, fresh: Node) => void} */
function update(old, fresh) {
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue && !isSelected(old)) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    // Only the user opens and closes a <details>.
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old instanceof HTMLElement && fresh instanceof HTMLElement) old.onclick = fresh.onclick;
  if (old instanceof HTMLInputElement && fresh instanceof HTMLInputElement) old.checked = fresh.checked;
  patch(old, ...fresh.childNodes);
}

/**
 * Gives `parent` these children, and changes only what differs. A node that has the focus or a selection is never
 * moved, and selected text stays as it is, because either would end what the user is doing.
 * @param {Element} parent
 * @param {Content[]} children
 */
export function patch(parent, ...children) {
  /** @type {Map<string, ChildNode[]>} */
  const unused = new Map();
  for (const node of parent.childNodes) unused.set(identity(node), [...(unused.get(identity(node)) ?? []), node]);
  let cursor = parent.firstChild;
  /** @param {Node | null} end */
  const removeUpTo = (end) => {
    while (cursor && cursor !== end) {
      const next = cursor.nextSibling;
      cursor.remove();
      cursor = next;
    }
  };
  for (const child of children) {
    const fresh = typeof child === "string" ? new Text(child) : child;
    const old = unused.get(identity(fresh))?.shift();
    if (old) update(old, fresh);
    if (old?.parentNode && (old === cursor || old.contains(document.activeElement) || isSelected(old))) {
      removeUpTo(old);
      cursor = old.nextSibling;
    } else {
      parent.insertBefore(old ?? fresh, cursor);
    }
  }
  removeUpTo(null);
}

/** @type {(className: string, ...children: Content[]) => HTMLDivElement} */
export const box = (className, ...children) => make("div", { className }, ...children);

/** @param {Content[]} children */
export const quiet = (...children) => make("span", { className: "quiet" }, ...children);

/** @type {(tone: string, text: string) => HTMLElement} */
export const badge = (tone, text) => make("span", { className: `badge ${tone}` }, text);

/** @type {(text: string, onclick: () => unknown, className?: string) => HTMLButtonElement} */
export const button = (text, onclick, className = "") => make("button", { type: "button", className, onclick }, text);

/** @param {unknown} error */
export const problem = (error) =>
  make("p", { className: "problem", role: "alert" }, ...withCommands(error instanceof Error ? error.message : String(error)));

/** @type {(title: string, controls: Content[], ...content: Content[]) => HTMLElement} */
export const card = (title, controls, ...content) =>
  make("section", { ariaLabel: title }, box("bar", make("h2", {}, title), ...controls), ...content);

/** @type {(queue: string, query?: Record<string, string>) => string} */
export const queueUrl = (queue, query) => `#queue/${encodeURIComponent(queue)}${query ? `?${new URLSearchParams(query)}` : ""}`;

/** @param {string} queue */
export const queueLink = (queue) => make("a", { href: queueUrl(queue) }, queue);

/** @type {(className: string, entries: [string, Content][]) => HTMLElement} */
export const facts = (className, entries) =>
  make("dl", { className }, ...entries.map(([name, value]) => keyed(name, box("", make("dt", {}, name), make("dd", {}, value)))));

/**
 * On a narrow screen each row becomes a block, in which each cell has its heading beside it.
 * @param {string[]} headings A `>` in front marks a column of figures, and a `~` one that a narrow screen omits.
 * @param {Row[]} rows
 * @param {string} ifEmpty
 */
export function table(headings, rows, ifEmpty) {
  if (rows.length === 0) return make("p", { className: "quiet empty" }, ifEmpty);
  /** @type {(tag: "th" | "td", content: Content, index: number) => HTMLElement} */
  const cell = (tag, content, index) => {
    const heading = headings[index];
    const className = `${heading.includes(">") ? "figure" : ""} ${heading.includes("~") ? "optional" : ""}`;
    const element = make(tag, { className }, content);
    element.dataset.label = heading.replace(/^[>~]+/, "");
    return element;
  };
  const head = make("tr", {}, ...headings.map((heading, index) => cell("th", heading.replace(/^[>~]+/, ""), index)));
  const body = rows.map(({ key, cells }) => keyed(key, make("tr", {}, ...cells.map((content, index) => cell("td", content, index)))));
  return box("scroll", make("table", {}, make("thead", {}, head), make("tbody", {}, ...body)));
}

/** Copies the element before the button. The newer clipboard API is missing on a page without TLS. @param {Event} event */
function copyPrevious({ currentTarget }) {
  const pressed = /** @type {HTMLElement} */ (currentTarget);
  getSelection()?.selectAllChildren(/** @type {Element} */ (pressed.previousElementSibling));
  if (document.execCommand("copy")) {
    getSelection()?.removeAllRanges();
    pressed.textContent = "Copied";
  }
}

/** @param {string} text */
export const copyable = (text) =>
  make("span", {}, make("code", {}, text), make("button", { type: "button", className: "copy", onclick: copyPrevious, ariaLabel: `Copy ${text}` }, "Copy"));

/** A command stands between backticks, or is MQSC: a verb, and then words in capitals with any values in brackets. */
const COMMAND = /`([^`]+)`|\b((?:ALTER|CLEAR|DEFINE|DELETE|DISPLAY|PING|REFRESH|RESET|RESOLVE|SET|START|STOP)(?= (?:QMGR|SECURITY|[A-Z]+\())(?: [A-Z][A-Z0-9]+\b(?:\((?:'[^']*'|[^()'])*\))?)+)/;

/** @type {(text: string) => Content[]} */
export const withCommands = (text) => text.split(COMMAND).flatMap((part, index) => (!part ? [] : index % 3 ? copyable(part) : part));

/**
 * Opens a modal dialog, which leaves the page when it is closed or when `signal` aborts.
 * @type {(title: string, signal: AbortSignal | undefined, ...content: Content[]) => HTMLDialogElement}
 */
export function openDialog(title, signal, ...content) {
  const dialog = make("dialog", { ariaLabel: title }, make("h2", {}, title), ...content);
  const open = new AbortController();
  dialog.addEventListener("close", () => {
    dialog.remove();
    open.abort();
  });
  signal?.addEventListener("abort", () => dialog.close(), { signal: open.signal });
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** @type {(label: string, control: HTMLElement) => HTMLElement} */
export const field = (label, control) => make("label", { className: "field" }, label, control);

/** A form that never loads another page. @type {(className: string, submit: () => unknown, ...content: Content[]) => HTMLFormElement} */
export function form(className, submit, ...content) {
  /** @param {Event} event */
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return make("form", { className, onsubmit }, ...content);
}
