// Who is connected: clients of every protocol, and other brokers.

import { commandButton } from "./actions.js";
import { display } from "./api.js";
import { loadChannels } from "./channels.js";
import { badge, box, quiet } from "./dom.js";
import { count } from "./format.js";

/** Only AMQP has a client id, and HTTP has a channel of its own. @param {Record<string, any>} connection */
export const protocolOf = ({ clientid, channel }) => (clientid ? "AMQP" : channel === "SYSTEM.HTTP.SVRCONN" ? "HTTP" : "Native");

/** @param {import("./view.js").View} view */
export function connectionsPage(view) {
  /** @param {Record<string, any>} connection */
  const clientItem = (connection) => {
    const { conn, appltag, userid, conname, pid, channel, secprot, objname, uowstate } = connection;
    const effect = `${appltag} is disconnected. Messages that it holds return to their queues, and its open units of work are rolled back.`;
    return {
      key: conn,
      text: `${conn} ${appltag} ${protocolOf(connection)} ${userid} ${conname} ${channel} ${objname}`,
      cells: () => [
        appltag,
        protocolOf(connection),
        userid || quiet("anonymous"),
        conname || `This host, process ${pid}`,
        quiet(channel),
        secprot === "NONE" ? quiet("no") : badge("good", secprot),
        [...new Set(objname.split(","))].join(", "),
        uowstate === "ACTIVE" ? badge("note", "open") : "",
        box("actions", commandButton(view, "Disconnect", effect, `STOP CONN(${conn})`)),
      ],
    };
  };
  /** The console's own requests are left out. They last a moment, and have nothing open. @param {AbortSignal} signal */
  const loadClients = async (signal) =>
    (await display("conn", "*", {}, signal)).filter((connection) => protocolOf(connection) !== "HTTP" || connection.objname).map(clientItem);

  /** @param {import("./api.js").Channel} channel */
  const brokerItem = ({ name, type, partner, messages }) => ({
    key: `${name} ${partner}`,
    text: `${name} ${partner}`,
    cells: () => [partner, name, type === "SDR" || type === "SVR" ? "to it" : "from it", count(messages)],
  });
  /** @param {AbortSignal} signal */
  const loadBrokers = async (signal) => (await loadChannels(signal)).filter(({ type, status }) => type !== "SVRCONN" && status === "RUNNING").map(brokerItem);

  return [
    view.list("Clients", ["Application", "Protocol", "User", "From", "~Channel", "TLS", "Has open", "Unit of work", ">"], loadClients, "No client is connected."),
    view.list("Brokers", ["Queue manager", "Channel", "Direction", ">Messages"], loadBrokers, "No other broker is connected."),
  ];
}
