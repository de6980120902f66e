// A queue's messages, a page at a time, with a search. The place is a cursor, so a draining queue skips nothing.

import { actOnMessages } from "./actions.js";
import { ofQueue, read } from "./api.js";
import { badge, box, button, card, form, make, patch, problem, quiet, table } from "./dom.js";
import { count, messages, moment, shortId, size } from "./format.js";
import { showMessage } from "./message.js";

/**
 * @typedef {{msg_id: string, put_time: string, standing: string, backout_count: number, correl_id?: string, key?: string,
 *   content_type?: string, dead_letter?: {reason_name: string}} & Record<string, unknown>} Descriptor
 * @typedef {{descriptor: Descriptor, stored: string, length: number, preview: string, is_binary: boolean}} Found
 */

const PAGE = 50;
const HEADINGS = ["", "Id", "Put", "State", "~Key", "~Correlation id", ">Size", "Body"];
const FIELDS = {
  text: ["Text in the body", "Exact text, such as order-4321"],
  id: ["Message id", "The whole id, or a part"],
  correl_id: ["Correlation id", "The whole id"],
  key: ["Key", "The whole key"],
  selector: ["Selector", "region = 'eu' AND amount > 100"],
  group: ["Failure", "2053, Q_FULL or parked"],
};

/** @param {Descriptor} descriptor */
const stateOf = ({ standing, dead_letter, expired }) =>
  dead_letter ? badge("warning", dead_letter.reason_name + (expired ? ", expired" : standing === "held" ? ", held" : "")) : badge({ ready: "good", parked: "warning" }[standing] ?? "note", standing);

/**
 * @param {import("./view.js").View} view
 * @param {string} queue
 * @param {() => number | undefined} depthOf For the progress of a search, if the user may know it.
 */
export function messageList(view, queue, depthOf) {
  const [status, actions, content, pages] = [make("div", { role: "status" }), box("bar"), box("messages"), box("bar pages")];
  /** @type {Found[]} */
  let found = [];
  /** The stored numbers of the ticked messages. @type {Set<string>} */
  const chosen = new Set();
  /** Null at the end of the queue. @type {string?} */
  let next = null;
  let searching = new AbortController();
  let isSearching = false;

  /** @type {(label: string, rows: Found[]) => HTMLElement} */
  function tick(label, rows) {
    const checked = rows.every(({ stored }) => chosen.has(stored));
    const onclick = () => {
      rows.forEach(({ stored }) => (checked ? chosen.delete(stored) : chosen.add(stored)));
      show();
    };
    return make("input", { type: "checkbox", ariaLabel: label, checked, onclick });
  }

  /** @param {Found} message */
  function rowOf(message) {
    const { descriptor, stored, length, preview, is_binary } = message;
    const id = shortId(descriptor.msg_id);
    const cells = [
      tick(`Choose ${id}`, [message]),
      button(id, () => showMessage(view, queue, message), "link"),
      moment(descriptor.put_time),
      stateOf(descriptor),
      descriptor.key ?? "",
      descriptor.correl_id ?? "",
      size(length),
      make("span", { className: "preview" }, ...(is_binary ? [quiet("hex "), preview.replace(/../g, "$& ")] : [preview])),
    ];
    return { key: stored, cells };
  }

  function show() {
    const picked = found.filter(({ stored }) => chosen.has(stored));
    const choice = { messages: picked.map(({ stored, descriptor }) => [stored, descriptor.msg_id]) };
    const haveFailed = picked.every(({ descriptor }) => descriptor.dead_letter || descriptor.standing === "parked");
    /** @type {(verb: import("./actions.js").Verb, isPossible: boolean, className?: string) => HTMLElement} */
    const act = (verb, isPossible, className) =>
      Object.assign(button(verb, () => actOnMessages(view, verb, queue, choice, "those that you ticked"), className), { disabled: picked.length === 0 || !isPossible });
    const all = make("label", {}, tick("Choose all", found), ` ${picked.length > 0 ? `${count(picked.length)} chosen` : "All on this page"}`);
    patch(actions, ...(found.length > 0 ? [all, act("Replay", haveFailed), act("Replay to", haveFailed), act("Move", true), act("Discard", true, "risky")] : []));
    const isCutShort = isSearching || next !== null;
    patch(content, table(HEADINGS, found.map(rowOf), isCutShort ? "" : view.get("value") ? "No message matches." : "There are no messages here."));

    /** The cursors of the earlier pages. @type {string[]} */
    const earlier = history.state?.earlier ?? [];
    /** @type {(label: string, after: string | null | undefined, earlier: string[]) => HTMLElement} */
    const turn = (label, after, earlier) =>
      Object.assign(button(label, () => isSearching || go({ after: after ?? "" }, earlier), "repeatable"), { disabled: typeof after !== "string" });
    const here = view.get("after");
    patch(pages, ...(here || next ? [turn("First", here ? "" : null, []), turn("Previous", earlier.at(-1), earlier.slice(0, -1)), turn("Next", next, [...earlier, here])] : []));
  }

  /** @type {(values: Record<string, string>, earlier: string[]) => void} */
  function go(values, earlier) {
    view.remember(values, true, { earlier });
    search();
  }

  async function search() {
    searching.abort();
    const mine = (searching = new AbortController());
    const signal = AbortSignal.any([view.signal, mine.signal]);
    const query = { by: view.get("by") || "text", value: view.get("value") };
    /** @type {Found[]} */
    const rows = [];
    /** @type {string?} */
    let after = view.get("after") || "0";
    let scanned = 0;
    /** @type {Node | undefined} */
    let ending;
    isSearching = true;
    try {
      while (after !== null && rows.length < PAGE) {
        const depth = depthOf();
        const bar = make("progress", depth ? { max: depth, value: scanned } : {});
        if (query.value) patch(status, box("bar", bar, `Searched ${messages(scanned)}, and found ${count(rows.length)}.`, button("Cancel", () => searching.abort())));
        /** @type {{messages: Found[], scanned: number, next: string?}} */
        const answer = await read(ofQueue(queue, "messages"), { ...query, after, limit: String(PAGE - rows.length) }, signal);
        rows.push(...answer.messages);
        scanned += answer.scanned;
        after = answer.next;
        [found, next] = [rows, after];
        show();
      }
    } catch (error) {
      if (mine !== searching || view.signal.aborted) return;
      ending = signal.aborted ? quiet(`The search was cancelled after ${messages(scanned)}. Next goes on with it.`) : problem(error);
      next = signal.aborted ? after : null;
    }
    isSearching = false;
    found = rows;
    chosen.clear();
    show();
    if (ending?.nodeName === "P") patch(content);
    patch(status, ...(ending ? [ending] : []));
    patch(listedAt, `As of ${new Date().toLocaleTimeString()}`);
  }

  const options = Object.entries(FIELDS).map(([value, [label]]) => make("option", { value, selected: value === view.get("by") }, label));
  const by = make("select", { ariaLabel: "Search by" }, ...options);
  const value = make("input", { type: "search", ariaLabel: "Search for", value: view.get("value"), spellcheck: false });
  by.onchange = () => (value.placeholder = FIELDS[/** @type {keyof FIELDS} */ (by.value)][1]);
  by.dispatchEvent(new Event("change"));
  const submit = () => go({ by: value.value && by.value, value: value.value, after: "" }, []);
  const listedAt = quiet();
  view.afterChange.push(search);
  search();
  const controls = [listedAt, button("Refresh", search), form("inline search", submit, by, value, make("button", { className: "primary" }, "Search"))];
  return card("Messages", controls, status, actions, content, pages);
}
