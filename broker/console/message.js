// One message: reading it whole, and putting one for a test.

import { asBytes, download, ofQueue, put } from "./api.js";
import { box, button, copyable, facts, field, form, make, openDialog, patch, problem, quiet } from "./dom.js";
import { count, size } from "./format.js";

/** A browser is slow with more at once, so a long body is shown in parts. */
const [TEXT_PART, HEX_PART] = [1 << 18, 1 << 14];
const MAX_JSON = 16 << 20;
const MAX_INDENT = 40;

/** @typedef {{parts: number, part: (index: number) => string}} Rendering */

/** @type {(text: string) => Rendering} */
function asText(text) {
  // A part must not end between the two halves of a character.
  /** @param {number} index */
  const start = (index) => index * TEXT_PART + Number(/[\udc00-\udfff]/.test(text.charAt(index * TEXT_PART)));
  return { parts: Math.max(1, Math.ceil(text.length / TEXT_PART)), part: (index) => text.slice(start(index), start(index + 1)) };
}

/** @type {(bytes: Uint8Array) => Rendering} */
function asHex(bytes) {
  /** @param {number} offset */
  const lineAt = (offset) => {
    const row = [...bytes.subarray(offset, offset + 16)];
    const digits = row.map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
    const letters = row.map((byte) => (byte >= 32 && byte < 127 ? String.fromCharCode(byte) : ".")).join("");
    return `${offset.toString(16).padStart(8, "0")}  ${digits.padEnd(47)}  ${letters}`;
  };
  /** @param {number} index */
  const part = (index) => {
    const length = Math.ceil(Math.min(HEX_PART, bytes.length - index * HEX_PART) / 16);
    return Array.from({ length }, (_, line) => lineAt(index * HEX_PART + 16 * line)).join("\n");
  };
  return { parts: Math.max(1, Math.ceil(bytes.length / HEX_PART)), part };
}

/** It only adds white space, because parsing would round long numbers. Undefined unless it is JSON. @param {string} text */
function indented(text) {
  if (text.length > MAX_JSON || !/^\s*[[{]/.test(text)) return undefined;
  try {
    JSON.parse(text);
  } catch {
    return undefined;
  }
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
  return text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return depth++, token + newLine();
    if (token === "}" || token === "]") return depth--, newLine() + token;
    return token === "," ? token + newLine() : token === ":" ? ": " : token.trim();
  });
}

/** Undefined if the bytes are not text in their character set. @type {(bytes: Uint8Array, contentType?: string) => string | undefined} */
function decoded(bytes, contentType) {
  try {
    return new TextDecoder(contentType?.match(/charset="?([\w-]+)/i)?.[1] ?? "utf-8", { fatal: true }).decode(bytes);
  } catch {
    return undefined;
  }
}

/** @type {(buffer: ArrayBuffer, descriptor: import("./messages.js").Descriptor) => Node[]} */
function bodyViewer(buffer, { msg_id, content_type }) {
  const bytes = new Uint8Array(buffer);
  const text = decoded(bytes, content_type);
  const json = text && indented(text);
  /** @type {Record<string, Rendering | undefined>} */
  const renderings = { Text: text === undefined ? undefined : asText(text), JSON: json ? asText(json) : undefined, Hex: asHex(bytes) };
  const [controls, shown] = [box("bar"), make("pre", { tabIndex: 0, ariaLabel: "Body" })];

  function save() {
    const href = URL.createObjectURL(new Blob([buffer], { type: "application/octet-stream" }));
    make("a", { href, download: `${msg_id}.${json ? "json" : text === undefined ? "bin" : "txt"}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  /** @type {(mode: string, index: number) => void} */
  function show(mode, index) {
    const { parts, part } = /** @type {Rendering} */ (renderings[mode]);
    const tabs = Object.entries(renderings).map(([name, rendering]) =>
      Object.assign(button(name, () => show(name, 0)), { disabled: !rendering, ariaPressed: String(name === mode) }));
    /** @type {(label: string, to: number) => HTMLElement} */
    const turn = (label, to) => Object.assign(button(label, () => show(mode, to), "repeatable"), { disabled: to === index || to < 0 || to >= parts });
    const turns = parts > 1 ? [turn("Previous", index - 1), turn("Next", index + 1), turn("Last", parts - 1), quiet(`Part ${count(index + 1)} of ${count(parts)}`)] : [];
    patch(controls, box("tabs", ...tabs), button(`Download ${size(bytes.length)}`, save), ...turns);
    shown.className = mode === "Hex" ? "hex" : "";
    shown.textContent = part(index);
    shown.scrollTop = 0;
  }

  show(json ? "JSON" : text === undefined || text.includes("\0") ? "Hex" : "Text", 0);
  return [controls, shown];
}

/** @type {(view: import("./view.js").View, queue: string, message: import("./messages.js").Found) => Promise<void>} */
export async function showMessage(view, queue, { descriptor, stored }) {
  const { msg_id, ...others } = descriptor;
  const body = box("", quiet("Loading the body…"));
  /** @type {[string, string][]} */
  const fields = Object.entries(others).map(([name, value]) => [name, typeof value === "string" ? value : JSON.stringify(value)]);
  const close = button("Close", () => dialog.close(), "corner");
  const dialog = openDialog(`Message on ${queue}`, view.signal, close, make("p", {}, copyable(msg_id)), body, facts("fields", fields.filter(([, value]) => value !== "{}")));
  const loading = new AbortController();
  dialog.className = "wide";
  dialog.addEventListener("close", () => loading.abort());
  try {
    body.replaceChildren(...bodyViewer(await download(ofQueue(queue, "body"), { id: msg_id, stored }, loading.signal), descriptor));
  } catch (error) {
    patch(body, problem(error));
  }
}

/** @type {(view: import("./view.js").View, queue: string) => void} */
export function askForTestMessage(view, queue) {
  const body = make("textarea", { rows: 6, spellcheck: false });
  const inputs = {
    "content-type": make("input", { value: "text/plain;charset=utf-8" }),
    "ibm-mq-md-correlationid": make("input"),
    "keelmq-key": make("input"),
    "ibm-mq-usr": make("input", { placeholder: "region;eu, amount;120;integer" }),
  };
  const submit = make("button", { className: "primary" }, "Put");
  const result = box("");

  async function send() {
    submit.disabled = true;
    patch(result);
    const given = Object.entries(inputs).filter(([, input]) => input.value);
    try {
      await put(queue, body.value, Object.fromEntries(given.map(([header, input]) => [header, asBytes(input.value)])));
      const close = button("Close", () => dialog.close());
      fields.replaceWith(make("p", { role: "status" }, `The message is on ${queue}.`), box("buttons", close));
      close.focus();
      view.refresh();
    } catch (error) {
      patch(result, problem(error));
      submit.disabled = false;
    }
  }

  const labels = ["Content type", "Correlation id", "Key", "Properties, as name;value;type"];
  const fields = form(
    "",
    send,
    make("p", { className: "quiet" }, "It is persistent, and consumers get it as they do any other."),
    field("Body", body),
    box("columns", ...Object.values(inputs).map((input, index) => field(labels[index], input))),
    result,
    box("buttons", button("Cancel", () => dialog.close()), submit),
  );
  const dialog = openDialog(`Put a message on ${queue}`, view.signal, fields);
}
