// The first page: totals, findings, the queues, the latency and the channels.

import { read } from "./api.js";
import { stateOf, worstFirst } from "./channels.js";
import { box, button, card, facts, form, make, patch, queueLink, queueUrl, quiet, table } from "./dom.js";
import { findingsOf } from "./findings.js";
import { count, size, time } from "./format.js";
import { SERIES, sparkline } from "./plot.js";

/** @typedef {import("./api.js").Overview} Overview */

/** As the broker cuts the list. */
const PAGE = 50;
const MAX_CHANNELS = 6;
const QUEUE_HEADINGS = ["Queue", ">Depth", "~Depth over time", ">In/s", ">Out/s", "~Rates over time", ">~Size", ">Oldest", ">Consumers", ">~Wait p95", ">~Work p95"];
const SEGMENTS = {
  processing: "Broker processing",
  sync: "Log sync",
  wait: "Wait on the queue",
  transit: "Channel transit",
  consumer: "Consumer's own time",
};

/** @param {import("./api.js").Queue} queue */
function queueRow({ name, depth, max_depth, bytes, oldest_age, rate_in, rate_out, consumers, wait, consumer_time, history }) {
  const fill = make("meter", { max: max_depth, low: 0.8 * max_depth, high: 0.95 * max_depth, optimum: 0, value: depth, title: `of ${count(max_depth)}` });
  const cells = [
    queueLink(name),
    make("span", {}, count(depth), fill),
    sparkline(`Depth of ${name}`, history, SERIES.depth),
    make("span", { className: "in" }, count(rate_in)),
    make("span", { className: "out" }, count(rate_out)),
    sparkline(`Rates of ${name}`, history, SERIES.rates),
    size(bytes),
    time(depth > 0 ? oldest_age : undefined),
    count(consumers),
    time(wait?.p95),
    time(consumer_time?.p95),
  ];
  return { key: name, cells };
}

/** @param {Overview} overview */
const totalsOf = ({ totals, connections, disk, uptime }) =>
  facts("totals", [
    ["Messages", count(totals.depth)],
    ["In per second", count(totals.rate_in)],
    ["Out per second", count(totals.rate_out)],
    ["Connections", count(connections)],
    ["Free disk", disk ? size(disk.free) : "–"],
    ["Up for", time(uptime)],
  ]);

/** @param {Overview} overview */
function latencyOf({ latency }) {
  const rows = Object.entries(SEGMENTS).map(([key, name]) => ({ key, cells: [name, time(latency[key]?.p50), time(latency[key]?.p95), time(latency[key]?.p99)] }));
  return table(["Stage", ">p50", ">p95", ">p99"], rows, "");
}

/** @param {Overview} overview */
function channelsOf({ channels }) {
  const shown = worstFirst(channels).filter(({ name }) => !name.startsWith("SYSTEM.")).slice(0, MAX_CHANNELS);
  const rows = shown.map((channel) => ({ key: channel.name, cells: [channel.name, stateOf(channel), count(channel.waiting), count(channel.messages)] }));
  return table(["Channel", "State", ">Waiting", ">Messages"], rows, "No channel is defined.");
}

/** @param {import("./view.js").View} view */
export function overviewPage(view) {
  const [totals, findings, queues, pages, latency, channels] = [box(""), box(""), box(""), box("bar pages"), box(""), box("")];
  const skipped = () => Number(view.get("skip")) || 0;
  /** @param {Record<string, string>} values */
  const choose = (values) => {
    view.remember({ skip: "", ...values });
    reload();
  };

  /** @param {Overview} overview */
  function show(overview) {
    const [skip, total] = [skipped(), overview.queue_count];
    if (skip > 0 && skip >= total) return choose({});
    patch(totals, totalsOf(overview));
    patch(findings, ...findingsOf(overview.findings, overview.finding_count));
    patch(queues, table(QUEUE_HEADINGS, overview.queues.map(queueRow), view.get("filter") ? "No queue matches." : "No queue is defined yet."));
    /** @type {(label: string, to: number) => HTMLElement} */
    const turn = (label, to) => Object.assign(button(label, () => choose({ skip: to ? String(to) : "" }), "repeatable"), { disabled: to < 0 || to >= total });
    const place = quiet(`${count(skip + 1)} to ${count(skip + overview.queues.length)} of ${count(total)}`);
    patch(pages, ...(total > PAGE ? [turn("Previous", skip - PAGE), turn("Next", skip + PAGE), place] : []));
    patch(latency, latencyOf(overview));
    patch(channels, channelsOf(overview));
    onlyMatch = total === 1 ? overview.queues[0].name : undefined;
  }

  /** @type {string | undefined} */
  let onlyMatch;
  const { refusal, reload } = view.poll(
    (signal) => read("overview", { filter: view.get("filter"), system: String(view.get("system") !== ""), skip: String(skipped()) }, signal),
    show,
  );
  const filter = make("input", { type: "search", placeholder: "Queue name", ariaLabel: "Filter queues", required: true, value: view.get("filter") });
  filter.oninput = () => {
    onlyMatch = undefined;
    choose({ filter: filter.value.trim() });
  };
  const system = make("input", { type: "checkbox", checked: view.get("system") !== "" });
  system.onchange = () => choose({ system: system.checked ? "yes" : "" });
  // A user who may browse a queue and not list them can still open it by its name.
  const opening = form("inline", () => (location.hash = queueUrl(onlyMatch ?? filter.value.trim())), filter, make("button", {}, "Open"));
  return [
    refusal,
    totals,
    card("Findings", [], findings),
    card("Queues", [make("label", {}, system, " Empty SYSTEM.*"), opening], queues, pages),
    box("pair", card("Latency", [], latency), card("Channels", [make("a", { href: "#channels" }, "All channels")], channels)),
  ];
}
