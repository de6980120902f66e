// What needs attention, worst first. All but the first few are folded away.

import { badge, keyed, make, quiet, withCommands } from "./dom.js";
import { count } from "./format.js";

const UNFOLDED = 3;

/** @param {import("./api.js").Finding[]} findings */
const list = (findings) =>
  make("ul", { className: "findings" }, ...findings.map(({ severity, kind, subject, text, next_step }) =>
    keyed(`${kind} ${subject}`, make("li", {}, badge(severity, severity), make("span", {}, text), quiet(...withCommands(next_step))))));

/** @type {(findings: import("./api.js").Finding[], total?: number) => Node[]} */
export function findingsOf(findings, total = findings.length) {
  if (total === 0) return [make("ul", { className: "findings" }, make("li", {}, badge("good", "ok"), "Nothing needs attention."))];
  const [first, rest] = [findings.slice(0, UNFOLDED), findings.slice(UNFOLDED)];
  if (rest.length === 0) return [list(first)];
  const critical = rest.filter(({ severity }) => severity === "critical").length;
  const summary = make("summary", {}, `${count(total - UNFOLDED)} more${critical > 0 ? `, of which ${count(critical)} critical` : ""}`);
  const beyond = total > findings.length ? [quiet(...withCommands("`keelmq status` lists the rest."))] : [];
  return [list(first), make("details", {}, summary, list(rest), ...beyond)];
}
