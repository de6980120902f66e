// Every message that waits for an operator, in groups: dead letters by their reason, and parked and damaged messages.

import { actOnMessages } from "./actions.js";
import { Failure, ofQueue, read } from "./api.js";
import { badge, box, button, card, make, patch, queueLink, queueUrl, quiet, table, withCommands } from "./dom.js";
import { count } from "./format.js";

/**
 * @typedef {import("./api.js").Queue} Queue
 * @typedef {{name: string, count: number, cause: string, reason?: string, meant_for?: string}} Group
 * @typedef {{queue: Queue, groups: Group[], note?: string}} Listing
 */

/** Listing more messages than this can take longer than a read may. */
const DEEP = 100_000;
const HEADINGS = ["Queue", "Reason", ">Count", "Meant for", "The first one's cause", ">"];

/** A queue is listed again only if this has changed, since a deep one takes a while. @param {Queue} queue */
const versionOf = ({ arrived, departed, stuck, dead_letters }) => `${arrived} ${departed} ${stuck} ${dead_letters}`;

/** @type {(queue: Queue, signal: AbortSignal) => Promise<Listing>} */
async function list(queue, signal) {
  try {
    const { groups, is_complete } = await read(ofQueue(queue.name, "dead-letters"), {}, signal, queue.depth > DEEP);
    return { queue, groups, note: is_complete ? undefined : "It has more than these. The rest appear as you deal with them." };
  } catch (error) {
    if (!(error instanceof Failure) || [0, 401, 503].includes(error.status)) throw error;
    return { queue, groups: [], note: `Its messages cannot be listed. ${error.message}` };
  }
}

/** @type {(view: import("./view.js").View, listing: Listing) => import("./dom.js").Row[]} */
function rowsOf(view, { queue, groups, note }) {
  const rows = groups.map(({ name, count: number, cause, reason, meant_for }) => {
    const which = reason ? `those with the reason ${reason} that were meant for ${meant_for}` : `those that are ${name}`;
    /** @type {(verb: import("./actions.js").Verb, className?: string) => HTMLElement} */
    const act = (verb, className) => button(verb, () => actOnMessages(view, verb, queue.name, { group: name }, which), className);
    const show = make("a", { href: queueUrl(queue.name, { by: "group", value: name }), className: "button" }, "Show");
    const actions = [...(name === "damaged" ? [] : [show, act("Replay", "primary"), act("Replay to"), act("Move")]), act("Discard", "risky")];
    const advice = { damaged: "The broker cannot read them from its disk.", parked: queue.why_parked }[name];
    const why = box("quiet", box("", cause), box("", ...withCommands(advice ?? "")));
    const cells = [queueLink(queue.name), badge(reason ? "warning" : "critical", reason ?? name), count(number), meant_for ?? "", why, box("actions", ...actions)];
    return { key: `${queue.name} ${name}`, cells };
  });
  if (note) rows.push({ key: queue.name, cells: [queueLink(queue.name), "", count(queue.dead_letters + queue.stuck), "", quiet(...withCommands(note)), ""] });
  return rows;
}

/** @param {import("./view.js").View} view */
export function deadLettersPage(view) {
  const [content, more] = [box("", table([], [], "Loading…")), quiet()];
  /** @type {Map<string, Listing>} */
  const known = new Map();
  view.afterChange.push(() => known.clear());

  /** @param {AbortSignal} signal */
  async function load(signal) {
    /** @type {import("./api.js").Overview} */
    const { queues, queue_count } = await read("overview", { failed: "true" }, signal);
    const listings = [];
    for (const queue of queues) {
      const earlier = known.get(queue.name);
      const listing = earlier && versionOf(earlier.queue) === versionOf(queue) ? { ...earlier, queue } : await list(queue, signal);
      known.set(queue.name, listing);
      listings.push(listing);
    }
    return { listings, queue_count };
  }

  const { refusal } = view.poll(load, ({ listings, queue_count }) => {
    patch(more, queue_count > listings.length ? `The first ${listings.length} of ${count(queue_count)} queues` : "");
    patch(content, table(HEADINGS, listings.flatMap((listing) => rowsOf(view, listing)), "There are no dead letters, and no parked messages."));
  });
  return [card("Dead letters and parked messages", [more], refusal, content)];
}
