// Plots of a queue's last hour, which the broker keeps.

import { box, make } from "./dom.js";
import { clock } from "./format.js";

/** @typedef {import("./api.js").Point} Point */
/** @typedef {{key: keyof Point, label: string, tone: string}} Series */

/** A young broker's plots span at least so many points, so that two of them do not fill the width. */
const FEWEST_POINTS = 16;
const [WIDTH, HEIGHT] = [1000, 100];

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: (Node | string)[]) => Element} */
function draw(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** The lowest round number above every value, whose half is round too. @type {(points: Point[], series: Series[]) => number} */
function topOf(points, series) {
  const most = Math.max(0, ...points.flatMap((point) => series.map(({ key }) => point[key] ?? 0)));
  const magnitude = 10 ** Math.floor(Math.log10(most || 2));
  return magnitude * ([2, 4, 6, 8].find((step) => step * magnitude >= most) ?? 10);
}

/** @type {(points: Point[], index: number) => number} */
const xOf = (points, index) => WIDTH * (1 - (points.length - 1 - index) / (Math.max(points.length, FEWEST_POINTS) - 1));

/** A point without a value leaves a gap. One after a gap begins with a level stretch, so that it shows even alone. @type {(points: Point[], series: Series[], top: number) => Element[]} */
const lines = (points, series, top) =>
  series.map(({ key, tone }) => {
    const steps = points.map(({ [key]: value }, index) => {
      if (value === null) return "";
      /** @param {number} at */
      const place = (at) => `${Math.max(0, xOf(points, at)).toFixed(1)} ${(HEIGHT * (1 - value / top)).toFixed(1)}`;
      return `${(points[index - 1]?.[key] ?? null) === null ? `M${place(index - 0.5)}` : ""}L${place(index)}`;
    });
    return draw("path", { d: steps.join(""), class: tone });
  });

/** @type {(label: string, className: string, ...children: Element[]) => Element} */
const picture = (label, className, ...children) =>
  draw("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label, class: className }, ...children);

/** @type {(label: string, points: Point[], series: Series[]) => Element} */
export const sparkline = (label, points, series) => picture(label, "sparkline", ...lines(points, series, topOf(points, series)));

/**
 * @param {string} title
 * @param {Point[]} points
 * @param {number} seconds The length of one point.
 * @param {Series[]} series
 * @param {(value: number) => string} format
 */
export function plot(title, points, seconds, series, format) {
  const top = topOf(points, series);
  const steps = Math.max(points.length, FEWEST_POINTS) - 1;
  const hasData = points.some((point) => series.some(({ key }) => point[key] !== null));
  /** @param {number} back */
  const timeOf = (back) => clock(Date.now() - back * seconds * 1000);
  const grid = [0, 0.5, 1].map((share) => draw("path", { d: `M0 ${HEIGHT * share}H${WIDTH}`, class: "grid" }));
  const tips = points.map((point, index) => {
    const values = series.map(({ key, label }) => `${label}: ${point[key] === null ? "–" : format(point[key])}`);
    const tip = draw("title", {}, [timeOf(points.length - 1 - index), ...values].join("\n"));
    return draw("rect", { x: xOf(points, index) - WIDTH / steps / 2, width: WIDTH / steps, height: HEIGHT }, tip);
  });
  /** @type {(className: string, labels: string[]) => HTMLElement} */
  const axis = (className, labels) => box(className, ...labels.map((label) => make("span", {}, label)));
  return make(
    "figure",
    { className: "plot" },
    make("figcaption", {}, make("strong", {}, title), ...series.map(({ label, tone }) => make("span", { className: `legend ${tone}` }, label))),
    axis("y-axis", hasData ? [format(top), format(top / 2), "0"] : ["", "no data", ""]),
    picture(`${title}, up to ${format(top)}`, "", ...grid, ...lines(points, series, top), ...tips),
    axis("x-axis", [timeOf(steps), timeOf(steps / 2), "now"]),
  );
}

/** @type {Record<string, Series[]>} */
export const SERIES = {
  depth: [{ key: "depth", label: "Messages", tone: "note" }],
  rates: [{ key: "rate_in", label: "In", tone: "in" }, { key: "rate_out", label: "Out", tone: "out" }],
  latency: [{ key: "wait", label: "Wait", tone: "warning" }, { key: "consumer_time", label: "Consumer", tone: "out" }],
};
