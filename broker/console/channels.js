// The channels, with their states and what an operator can do to them.

import { commandButton, confirmAction, output } from "./actions.js";
import { quoted, read, runScript } from "./api.js";
import { badge, box, button, quiet, withCommands } from "./dom.js";
import { count, time } from "./format.js";

/** @typedef {import("./api.js").Channel} Channel */

/** @type {Record<string, string>} */
const TONES = { RUNNING: "good", INACTIVE: "note", STOPPED: "critical" };
const HEADINGS = ["Channel", "Type", "State", "Partner", ">Waiting", ">Messages", ">~Transit p95", "Cause", ">"];

/** @param {Channel} channel */
export const stateOf = ({ status }) => badge(TONES[status] ?? "warning", status);

/** @param {Channel} channel */
const isWell = ({ status }) => status === "RUNNING" || status === "INACTIVE";

/** @param {Channel[]} channels */
export const worstFirst = (channels) => [...channels].sort((first, second) => Number(isWell(first)) - Number(isWell(second)));

/** The status has no queue with an empty name, so only the rest of it comes. @type {(signal: AbortSignal) => Promise<Channel[]>} */
export const loadChannels = async (signal) => (await read("overview", { queue: "" }, signal)).channels;

/** @type {(view: import("./view.js").View, channel: Channel) => Node} */
function actionsOf(view, { name, type }) {
  const channel = `CHANNEL(${quoted(name)})`;
  const stopping = type === "SVRCONN" ? `The clients of ${name} are disconnected, and no new one is admitted.` : `${name} stops, and its messages wait on their transmission queue.`;
  const lockout = name === "SYSTEM.HTTP.SVRCONN" ? " This console uses that channel, so you will need `keelmq mqsc` to start it." : "";
  const ping = () => confirmAction(view, { title: `Ping ${name}`, verb: "Ping" }, async () => ({ content: [output(await runScript(`PING ${channel}`))] }));
  return box(
    "actions",
    ...(type === "SDR" || type === "SVR" ? [button("Ping", ping)] : []),
    commandButton(view, "Start", `${name} starts, or tries again at once.`, `START ${channel}`),
    commandButton(view, "Stop", `${stopping} It stays stopped until you start it.${lockout}`, `STOP ${channel}`),
  );
}

/** @param {import("./view.js").View} view */
export function channelsPage(view) {
  /** @param {Channel} channel */
  const itemOf = (channel) => ({
    key: `${channel.name} ${channel.partner}`,
    text: `${channel.name} ${channel.type} ${channel.status} ${channel.partner}`,
    cells: () => [
      channel.name,
      quiet(channel.type),
      stateOf(channel),
      channel.type === "SVRCONN" ? `Clients:\u00a0${count(channel.clients)}` : channel.partner,
      count(channel.waiting),
      count(channel.messages),
      time(channel.transit?.p95),
      quiet(...(channel.status === "RUNNING" ? [] : withCommands(channel.last_error))),
      actionsOf(view, channel),
    ],
  });
  // They keep the order of their names, so that a row with buttons stays in place.
  return [view.list("Channels", HEADINGS, async (signal) => (await loadChannels(signal)).map(itemOf), "No channel is defined.")];
}
