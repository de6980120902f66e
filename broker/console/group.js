// The members of a group, as this one sees them. A follower shows this page too.

import { read } from "./api.js";
import { badge, box, card, make, patch, quiet, table, withCommands } from "./dom.js";
import { findingsOf } from "./findings.js";
import { size } from "./format.js";

/**
 * @typedef {{name: string, role: string, in_sync: boolean, backlog: number, address: string?, fault: string?, damage: string?}} Member
 * @typedef {{member: string, leader: string?, members: Member[], findings: import("./api.js").Finding[]}} Group
 */

/** @type {Record<string, string>} */
const TONES = { leader: "good", follower: "note", learner: "warning", unreachable: "critical" };
const SINGLE = "This is a single broker. A group of three or five members survives the loss of a host. To try one, run `keelmq group demo`";

/** @param {Member} member */
const rowOf = ({ name, role, in_sync, backlog, address, fault, damage }) => ({
  key: name,
  cells: [name, badge(TONES[role], role), in_sync ? "yes" : badge("warning", "no"), size(backlog), address ?? "", quiet(damage ?? fault ?? "")],
});

/** @param {Group?} group */
function cardsOf(group) {
  if (!group) return [card("Group", [], make("p", { className: "quiet empty" }, ...withCommands(SINGLE)))];
  const summary = quiet(`${group.leader ? `${group.leader} leads` : "No leader serves"}, as ${group.member} sees it.`);
  return [
    card("Members", [summary], table(["Member", "Role", "In sync", ">Lag", "Address", "Fault"], group.members.map(rowOf), "")),
    card("Findings", [], ...findingsOf(group.findings)),
  ];
}

/** @param {import("./view.js").View} view */
export function groupPage(view) {
  const content = box("");
  const { refusal } = view.poll((signal) => read("group", {}, signal), (group) => patch(content, ...cardsOf(group)));
  return [refusal, content];
}
