// Whatever changes the broker goes through one dialog. It shows what will happen, asks once and runs once.

import { Failure, ofQueue, post, runScript } from "./api.js";
import { box, button, field, form, make, openDialog, patch, problem, withCommands } from "./dom.js";
import { count, messages } from "./format.js";

/**
 * @typedef {import("./dom.js").Content} Content
 * @typedef {import("./view.js").View} View
 * @typedef {{show: (...content: Content[]) => void, isStopped: () => boolean}} Progress
 * @typedef {{content: Content[], run?: (progress: Progress) => Promise<Content[]>}} Proposal Without `run`, there is nothing to do.
 * @typedef {"all" | {group: string} | {messages: string[][]}} Choice
 * @typedef {"Replay" | "Replay to" | "Move" | "Discard" | "Clear"} Verb
 */

/** @param {string} text */
const line = (text) => make("p", {}, ...withCommands(text));

/**
 * @param {View} view
 * @param {{title: string, verb: string, isDangerous?: boolean, question?: string}} labels `question` is asked first, if there is one.
 * @param {(answer: string) => Promise<Proposal> | Proposal} propose It must change nothing.
 */
export function confirmAction(view, { title, verb, isDangerous, question }, propose) {
  const [content, buttons] = [box(""), box("buttons")];
  const dialog = openDialog(title, view.signal, content, buttons);

  /** The focus goes to the harmless button, so that a held key confirms nothing. @type {(shown: Content[], label: string, ...others: Content[]) => void} */
  const step = (shown, label, ...others) => {
    const leave = button(label, () => dialog.close());
    content.replaceChildren(...shown);
    buttons.replaceChildren(leave, ...others);
    leave.focus();
  };

  /** @param {NonNullable<Proposal["run"]>} run */
  async function carryOut(run) {
    let isStopped = false;
    const status = make("div", { role: "status" }, "Working…");
    const stop = () => (isStopped = true);
    content.append(status);
    buttons.replaceChildren(button("Stop", stop));
    dialog.oncancel = (event) => {
      event.preventDefault();
      stop();
    };
    const progress = { show: patch.bind(null, status), isStopped: () => isStopped || !dialog.open };
    const result = await run(progress).catch((error) => [problem(error)]);
    dialog.oncancel = null;
    step([make("div", { role: "status" }, ...result)], "Close");
    view.refresh();
  }

  /** @param {string} answer */
  async function offer(answer) {
    step([line("Looking…")], "Cancel");
    try {
      const { content: shown, run } = await propose(answer);
      if (run) step(shown, "Cancel", button(verb, () => carryOut(run), isDangerous ? "danger" : "primary"));
      else step(shown, "Close");
    } catch (error) {
      step([problem(error)], "Close");
    }
  }

  if (!question) return void offer("");
  const input = make("input", { required: true, spellcheck: false });
  const asking = form("", () => offer(input.value.trim()), field(question, input));
  step([asking], "Cancel", button("Continue", () => asking.requestSubmit(), "primary"));
  input.focus();
}

/** @type {(result: {text: string, hasFailed: boolean}) => HTMLElement} */
export const output = ({ text, hasFailed }) => make("pre", { className: hasFailed ? "failed" : "", tabIndex: 0 }, text);

/** A button that runs one MQSC command. @type {(view: View, verb: string, effect: string, command: string) => HTMLElement} */
export const commandButton = (view, verb, effect, command) =>
  button(verb, () =>
    confirmAction(view, { title: verb, verb }, () => ({
      content: [line(effect), make("pre", {}, command)],
      run: async () => [output(await runScript(command))],
    })),
  );

/** @type {Record<Verb, {action: (target: string) => unknown, effect: (target: string) => string, past: string}>} */
const VERBS = {
  Replay: { action: () => "replay", effect: () => "Each goes back to the queue that it was meant for, with all its attempts.", past: "Replayed" },
  "Replay to": { action: (replay_to) => ({ replay_to }), effect: (target) => `They go to ${target} as ordinary messages.`, past: "Replayed" },
  Move: { action: (move) => ({ move }), effect: (target) => `They go to ${target} as they are. A dead letter stays one, and a message from a transmission queue becomes one unless it goes to another.`, past: "Moved" },
  Discard: { action: () => "discard", effect: () => "They are deleted, and cannot be brought back.", past: "Discarded" },
  Clear: { action: () => "discard", effect: () => "They are deleted, and cannot be brought back.", past: "Discarded" },
};

/** @type {(token: string, total: number, past: string, progress: Progress) => Promise<Content[]>} */
async function runPlan(token, total, past, progress) {
  let [done, gone, hasMore] = [0, 0, true];
  /** @type {unknown} */
  let failure;
  while (hasMore && !progress.isStopped()) {
    const answer = await post(`plans/${token}`).catch((error) => ({ done: 0, gone: 0, refusal: error }));
    done += answer.done;
    gone += answer.gone;
    hasMore = answer.has_more;
    failure = answer.refusal ?? failure;
    progress.show(make("progress", { max: total, value: done + gone }), ` ${count(done)} of ${count(total)}`);
  }
  return [
    line(`${past} ${failure instanceof Failure && failure.status === 0 ? "at least " : ""}${count(done)} of ${messages(total)}.`),
    ...(gone > 0 ? [line(`${messages(gone)} had left or changed meanwhile, or a client held them.`)] : []),
    ...(failure ? [problem(failure)] : []),
  ];
}

/**
 * The broker lists the messages before the question is asked, and then acts on those alone.
 * @param {View} view
 * @param {Verb} verb
 * @param {string} queue
 * @param {Choice} choice
 * @param {string} which Says what was chosen.
 */
export function actOnMessages(view, verb, queue, choice, which) {
  const { action, effect, past } = VERBS[verb];
  const question = verb === "Move" || verb === "Replay to" ? "To which queue? Write QUEUE, or QUEUE@QMGR." : undefined;
  const word = verb.split(" ")[0];
  confirmAction(view, { title: `${word} messages`, verb: word, isDangerous: past === "Discarded", question }, async (target) => {
    const plan = await post(ofQueue(queue, "plans"), { action: action(target), choice });
    const held = plan.held > 0 ? [line(`Clients hold ${messages(plan.held)} more, which stay.`)] : [];
    if (plan.count === 0) return { content: [line("There are no such messages now."), ...held] };
    if (plan.is_hopeless) return { content: [problem(plan.refusal)] };
    const content = [
      make("p", {}, make("strong", {}, `${word} ${messages(plan.count)} on ${plan.queue ?? queue}`), plan.is_complete ? `: ${which}.` : "."),
      line(`${effect(target)} Messages that arrive from now on are not touched.`),
      ...held,
      ...(plan.is_complete ? [] : [line("The queue has more than one action takes. Repeat it for the rest.")]),
      ...(plan.refusal ? [problem(`Some will stay: ${plan.refusal}`)] : []),
    ];
    return { content, run: (progress) => runPlan(plan.token, plan.count, past, progress) };
  });
}
