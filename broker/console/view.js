// One visit to a page: its place in the URL, and the data that it keeps up to date. Leaving the page ends all of it.

import { Failure, login, read } from "./api.js";
import { box, card, make, patch, problem, quiet, table, withCommands } from "./dom.js";
import { count } from "./format.js";

const POLL_MS = 2000;
/** After a slow answer a poll waits this many times as long, so that the console takes little of a busy broker. */
const SLOWDOWN = 4;
const MAX_ROWS = 200;

/** @typedef {{loadedAt?: number, failure?: Error, reload: () => void}} Source */

export class View {
  #controller = new AbortController();
  /** @type {Source[]} */
  sources = [];
  /** What has no timer of its own, and still follows a change. @type {(() => void)[]} */
  afterChange = [];

  /** @param {string} path @param {string} query */
  constructor(path, query) {
    this.path = path;
    this.query = new URLSearchParams(query);
  }

  get signal() {
    return this.#controller.signal;
  }

  close() {
    this.#controller.abort();
  }

  /** Loads everything again, at once. */
  refresh() {
    for (const source of this.sources) source.reload();
    for (const reload of this.afterChange) reload();
  }

  /** @param {string} name */
  get(name) {
    return this.query.get(name) ?? "";
  }

  /** Notes the user's place, so that a reload finds it again. @param {Record<string, string>} values */
  remember(values, isNewStep = false, state = history.state) {
    for (const [name, value] of Object.entries(values)) {
      if (value) this.query.set(name, value);
      else this.query.delete(name);
    }
    history[isNewStep ? "pushState" : "replaceState"](state, "", `#${this.path}${this.query.size ? `?${this.query}` : ""}`);
  }

  /**
   * Loads and shows data until the page is left. Returns the element in which a refusal appears.
   * @template T
   * @param {(signal: AbortSignal) => Promise<T>} load
   * @param {(data: T) => void} show
   */
  poll(load, show) {
    const refusal = box("");
    let running = new AbortController();
    /** @type {ReturnType<typeof setTimeout> | undefined} */
    let timer;
    /** @type {Source} */
    const source = { reload: () => void run() };
    const run = async () => {
      running.abort();
      running = new AbortController();
      clearTimeout(timer);
      const signal = AbortSignal.any([this.signal, running.signal]);
      const started = Date.now();
      if (!signal.aborted && !(document.hidden && source.loadedAt)) {
        try {
          const data = await load(signal);
          signal.throwIfAborted();
          show(data);
          Object.assign(source, { loadedAt: Date.now(), failure: undefined });
        } catch (error) {
          if (!signal.aborted) source.failure = /** @type {Error} */ (error);
        }
      }
      if (signal.aborted) return;
      const status = source.failure instanceof Failure ? source.failure.status : undefined;
      const hint = login.user ? ["You may not see this. ", ...withCommands(source.failure?.message ?? "")] : ["Sign in to see this."];
      if (status === 403) patch(refusal, make("p", { className: "quiet empty" }, ...hint));
      else patch(refusal, ...(source.failure && !concernsAll(source.failure) ? [problem(source.failure)] : []));
      document.dispatchEvent(new Event("polled"));
      // Each refusal of a right is written to the audit log, so it is not asked for again.
      if (status !== 403) timer = setTimeout(run, Math.max(POLL_MS, source.failure ? 0 : SLOWDOWN * (Date.now() - started)));
      else if (login.user) watchLogin(signal);
    };
    this.sources.push(source);
    run();
    return { refusal, reload: source.reload };
  }

  /**
   * A card with a table that follows the broker, and a filter.
   * @param {string} title
   * @param {string[]} headings
   * @param {(signal: AbortSignal) => Promise<{key: string, cells: () => import("./dom.js").Content[], text: string}[]>} load
   * @param {string} ifEmpty
   */
  list(title, headings, load, ifEmpty) {
    const name = title.toLowerCase();
    const [content, summary] = [box(""), quiet()];
    /** @type {Awaited<ReturnType<typeof load>> | undefined} */
    let items;
    const show = () => {
      if (!items) return;
      const wanted = filter.value.trim().toLowerCase();
      const matching = items.filter(({ text }) => text.toLowerCase().includes(wanted));
      const rows = matching.slice(0, MAX_ROWS).map(({ key, cells }) => ({ key, cells: cells() }));
      patch(summary, matching.length > MAX_ROWS ? `The first ${MAX_ROWS} of ${count(matching.length)}` : "");
      patch(content, table(headings, rows, wanted ? "Nothing matches the filter." : ifEmpty));
    };
    const oninput = () => {
      this.remember({ [name]: filter.value });
      show();
    };
    const filter = make("input", { type: "search", placeholder: "Filter", ariaLabel: `Filter ${name}`, value: this.get(name), oninput });
    const { refusal } = this.poll(load, (loaded) => {
      items = loaded;
      show();
    });
    return card(title, [summary, filter], refusal, content);
  }
}

/** Asks now and then whether the login still works, for a page that has nothing else to ask. @param {AbortSignal} signal */
function watchLogin(signal) {
  const again = () => watchLogin(signal);
  // A refusal is kept in `login`, from which the header shows it.
  setTimeout(() => signal.aborted || read("session", {}, signal).then(again, () => {}), POLL_MS);
}

/** Whether a failure is the broker's or the login's, and not that of one part of a page. @param {Error} failure */
export const concernsAll = (failure) => failure instanceof Failure && [0, 401, 503].includes(failure.status);
