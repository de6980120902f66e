// The topics, and the subscriptions to them.

import { display } from "./api.js";
import { badge, queueLink, quiet } from "./dom.js";
import { count } from "./format.js";

/** @param {string} value */
const allowed = (value) => (value === "DISABLED" ? badge("warning", "inhibited") : quiet("allowed"));

/** @param {Record<string, any>} topic */
const topicItem = ({ topicstr, admin, subcount, retained, pub, sub }) => ({
  key: topicstr,
  text: `${topicstr} ${admin}`,
  cells: () => [topicstr, admin, count(subcount), retained === "YES" ? "yes" : quiet("no"), allowed(pub), allowed(sub)],
});

/** @param {Record<string, any>} subscription */
const subscriptionItem = ({ sub, filter, dest, durable, active, curdepth, nummsgs, skipped }) => ({
  key: sub,
  text: `${sub} ${filter} ${dest}`,
  cells: () => [
    sub,
    filter,
    queueLink(dest),
    durable === "YES" ? "yes" : quiet("no"),
    active === "YES" ? badge("good", "connected") : quiet("none"),
    count(curdepth ?? 0),
    count(nummsgs),
    count(skipped),
  ],
});

/** @param {import("./view.js").View} view */
export const topicsPage = (view) => [
  view.list(
    "Topics",
    ["Topic string", "Object", ">Subscriptions", "Retained", "Publishing", "Subscribing"],
    async (signal) => (await display("tpstatus", "#", {}, signal)).map(topicItem),
    "No topic is defined, subscribed to by its name, or has a retained message.",
  ),
  view.list(
    "Subscriptions",
    ["Subscription", "Topic filter", "Queue", "Durable", "Subscriber", ">Depth", ">Copies", ">Skipped"],
    async (signal) => (await display("sbstatus", "*", {}, signal)).map(subscriptionItem),
    "There are no subscriptions.",
  ),
];
