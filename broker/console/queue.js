// One queue: its findings, its last hour, its messages, its settings and who has it open.

import { actOnMessages, commandButton } from "./actions.js";
import { display, quoted, read } from "./api.js";
import { protocolOf } from "./connections.js";
import { badge, box, button, card, facts, make, patch, table } from "./dom.js";
import { findingsOf } from "./findings.js";
import { count, size, time } from "./format.js";
import { askForTestMessage } from "./message.js";
import { messageList } from "./messages.js";
import { SERIES, plot } from "./plot.js";

/** @typedef {import("./api.js").Queue} Queue */
/** @typedef {import("./view.js").View} View */

const MAX_HANDLES = 100;
const MAIN_SETTINGS = `type descr target rname rqmname usage maxdepth maxmsgl maxfsize defpsist msgdlvsq bothresh boqname retrylim lease
  maxrate dedupint capexpry streamq`.split(/\s+/);

/** @type {(view: View, queue: Queue) => Node[]} */
function switches(view, { name, refuses_puts, refuses_gets }) {
  /** @type {(attribute: string, calls: string, isInhibited: boolean, effect: string) => Node} */
  const toggle = (attribute, calls, isInhibited, effect) =>
    commandButton(
      view,
      `${isInhibited ? "Allow" : "Inhibit"} ${calls}`,
      isInhibited ? `${name} allows ${calls} again.` : effect,
      `ALTER QLOCAL(${quoted(name)}) ${attribute}(${isInhibited ? "ENABLED" : "DISABLED"})`,
    );
  return [
    toggle("PUT", "puts", refuses_puts, `Puts to ${name} are refused with 2051 until you allow them.`),
    toggle("GET", "gets", refuses_gets, `Nothing is delivered from ${name} until you allow gets. As in IBM MQ, it cannot be browsed either, so its messages cannot be listed or moved here meanwhile.`),
  ];
}

/** @type {(queue: Queue, seconds: number) => Node[]} */
const figuresOf = (queue, seconds) => [
  facts("totals", [
    ["Depth", make("span", {}, count(queue.depth), make("small", { className: "quiet" }, ` of ${count(queue.max_depth)}`))],
    ["In per second", count(queue.rate_in)],
    ["Out per second", count(queue.rate_out)],
    ["Oldest", time(queue.depth > 0 ? queue.oldest_age : undefined)],
    ["Size", size(queue.bytes)],
    ["Consumers", count(queue.consumers)],
  ]),
  make(
    "section",
    { className: "plots", ariaLabel: "Plots" },
    plot("Depth", queue.history, seconds, SERIES.depth, count),
    plot("Messages per second", queue.history, seconds, SERIES.rates, count),
    plot("Mean latency", queue.history, seconds, SERIES.latency, time),
  ),
];

/** @type {(view: View, name: string) => Node} */
function settingsCard(view, name) {
  const content = box("");
  /** @type {(settings: Record<string, any>, keys: string[]) => Node} */
  const listed = (settings, keys) => facts("settings", keys.filter((key) => (settings[key] ?? "") !== "").map((key) => [key.toUpperCase(), String(settings[key])]));
  const { refusal } = view.poll(
    (signal) => display("queue", name, {}, signal),
    ([settings]) => {
      if (!settings) return patch(content, table([], [], "There is no such queue."));
      const all = make("details", {}, make("summary", {}, "All attributes"), listed(settings, Object.keys(settings)));
      patch(content, listed(settings, MAIN_SETTINGS), all);
    },
  );
  return card("Settings", [], refusal, content);
}

/** @type {(view: View, name: string) => Node} */
function handlesCard(view, name) {
  const content = box("");
  /** @param {Record<string, any>} handle */
  const rowOf = (handle) => {
    const uses = [handle.input !== "NO" && "get", handle.output === "YES" && "put", handle.browse === "YES" && "browse"].filter(Boolean);
    return { key: handle.conn, cells: [handle.appltag, protocolOf(handle), handle.userid, handle.conname || "This host", uses.join(", ") || "nothing yet"] };
  };
  const { refusal } = view.poll(
    (signal) => display("qstatus", name, { type: "handle" }, signal),
    (handles) => {
      const more = handles.length > MAX_HANDLES ? [table([], [], `These are the first ${MAX_HANDLES} of ${count(handles.length)}.`)] : [];
      patch(content, table(["Application", "Protocol", "User", "From", "Uses"], handles.slice(0, MAX_HANDLES).map(rowOf), "Nobody has it open."), ...more);
    },
  );
  return card("Who has it open", [], refusal, content);
}

/** @type {(view: View, name: string) => Node[]} */
export function queuePage(view, name) {
  const [state, toggles, findings, figures] = [box("inline"), box("inline"), box(""), box("")];
  /** @type {number | undefined} */
  let depth;
  /** @param {import("./api.js").Overview} overview */
  function show({ queues: [queue], findings: found, point_seconds }) {
    depth = queue?.depth;
    patch(state, ...(queue?.refuses_puts ? [badge("warning", "puts inhibited")] : []), ...(queue?.refuses_gets ? [badge("warning", "gets inhibited")] : []));
    patch(toggles, ...(queue ? switches(view, queue) : []));
    patch(findings, ...(found.length > 0 ? [card("Findings", [], ...findingsOf(found))] : []));
    patch(figures, ...(queue ? figuresOf(queue, point_seconds) : []));
  }
  const { refusal } = view.poll((signal) => read("overview", { queue: name }, signal), show);
  const heading = box(
    "bar title",
    make("h2", {}, name),
    state,
    button("Put a message", () => askForTestMessage(view, name)),
    toggles,
    button("Move all", () => actOnMessages(view, "Move", name, "all", "all that it has")),
    button("Clear", () => actOnMessages(view, "Clear", name, "all", "all that it has"), "risky"),
  );
  return [heading, refusal, findings, figures, messageList(view, name, () => depth), box("pair", settingsCard(view, name), handlesCard(view, name))];
}
