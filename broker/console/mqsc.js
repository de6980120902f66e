// Runs MQSC. The output always stands under the script that it belongs to.

import { confirmAction, output } from "./actions.js";
import { runScript } from "./api.js";
import { box, card, form, make, problem, quiet } from "./dom.js";

/** The verbs that can remove messages. A script with one of them is shown for confirmation first. */
const REMOVES = /\b(CLEAR|DELETE|RESET|RESOLVE)\b/i;
const CONTINUATION = /[+-]\s*\n\s*/g;

/** It outlasts a visit to another page. */
let draft = "";

/** @param {import("./view.js").View} view */
export function mqscPage(view) {
  const script = make("textarea", { rows: 6, spellcheck: false, ariaLabel: "MQSC commands", placeholder: "DISPLAY QSTATUS(*) WHERE(CURDEPTH GT 0)", required: true, value: draft });
  const submit = make("button", { className: "primary" }, "Run");
  const result = make("div", { role: "log" });
  let isRunning = false;

  /** @param {string} text */
  async function run(text) {
    isRunning = true;
    submit.ariaDisabled = "true";
    const echo = make("pre", { className: "echo" }, text);
    result.replaceChildren(echo, quiet("Running…"));
    const shown = await runScript(text).then(output, problem);
    result.replaceChildren(echo, shown);
    isRunning = false;
    submit.ariaDisabled = null;
    return shown;
  }

  function begin() {
    const text = script.value;
    if (isRunning) return;
    result.replaceChildren();
    if (!REMOVES.test(text.replace(CONTINUATION, ""))) return run(text);
    confirmAction(view, { title: "Run MQSC", verb: "Run", isDangerous: true }, () => ({
      content: [make("p", {}, "This script can remove messages or objects, which cannot be undone."), make("pre", {}, text)],
      run: async () => [(await run(text)).cloneNode(true)],
    }));
  }

  script.oninput = () => (draft = script.value);
  script.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) script.form?.requestSubmit();
  };
  return [card("MQSC", [], form("", begin, script, box("buttons", quiet("Ctrl+Enter runs it"), submit)), result)];
}
