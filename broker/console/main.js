// Switches between the pages, and says how old their data is.

import { Failure, login, qmgrName, signOut } from "./api.js";
import { channelsPage } from "./channels.js";
import { connectionsPage } from "./connections.js";
import { deadLettersPage } from "./dead-letters.js";
import { byId, patch, problem, withCommands } from "./dom.js";
import { time } from "./format.js";
import { groupPage } from "./group.js";
import { mqscPage } from "./mqsc.js";
import { overviewPage } from "./overview.js";
import { queuePage } from "./queue.js";
import { askForLogin } from "./sign-in.js";
import { topicsPage } from "./topics.js";
import { View, concernsAll } from "./view.js";

/** @type {Map<string, (view: View, name: string) => Node[]>} */
const PAGES = new Map([
  ["overview", overviewPage],
  ["queue", queuePage],
  ["dead-letters", deadLettersPage],
  ["channels", channelsPage],
  ["topics", topicsPage],
  ["connections", connectionsPage],
  ["group", groupPage],
  ["mqsc", mqscPage],
]);

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
let view = new View("", "");
/** The refusal for which the sign-in dialog was last opened by itself. @type {Error | undefined} */
let prompted;

function route() {
  const [, path, query = ""] = /** @type {RegExpMatchArray} */ (location.hash.match(/^#?([^?]*)(?:\?(.*))?$/));
  const [asked, name = ""] = path.split("/");
  const page = PAGES.has(asked) ? asked : "overview";
  view.close();
  view = new View(page === asked ? path : page, query);
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.getAttribute("href") === `#${page}` ? "page" : null;
  try {
    main.replaceChildren(...(PAGES.get(page)?.(view, decodeURIComponent(name)) ?? []));
  } catch (error) {
    main.replaceChildren(problem(error));
  }
  showState();
  showName();
}

async function showName() {
  // The page's own requests report a failure.
  const name = await qmgrName().catch(() => "");
  if (!name) return;
  document.title = `${name} · keelmq`;
  patch(byId("qmgr"), name);
}

function showState() {
  const times = view.sources.flatMap((source) => source.loadedAt ?? []);
  const age = times.length > 0 ? Math.floor((Date.now() - Math.min(...times)) / 1000) : undefined;
  patch(byId("age"), age === undefined ? "" : `Updated ${age < 3 ? "just now" : `${time(age)} ago`}`);

  const failed = view.sources.find(({ failure, loadedAt }) => failure && (loadedAt || concernsAll(failure)));
  const failure = login.refusal ?? failed?.failure;
  // A follower can show only the group, so that is its first page.
  if (!location.hash && failure instanceof Failure && failure.status === 503) return location.replace("#group");
  const staleness = age === undefined ? "" : ` What is shown here is ${time(Math.max(age, 1))} old.`;
  byId("warning").hidden = !failure;
  patch(byId("warning"), ...withCommands(failure ? failure.message + staleness : ""));
  main.classList.toggle("stale", Boolean(failure));

  patch(byId("account"), login.user && !login.refusal ? `Sign out ${login.user}` : "Sign in");
  if (login.refusal && login.refusal !== prompted && !document.querySelector("dialog")) {
    prompted = login.refusal;
    askForLogin(route);
  }
}

byId("account").onclick = () => {
  if (!login.user || login.refusal) return askForLogin(route);
  signOut();
  route();
};

// The second click of a double click can land on whatever the first has brought up, so it never counts.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail > 1 && event.target instanceof Element && event.target.closest("button:not(.repeatable)")) {
      event.preventDefault();
      event.stopPropagation();
    }
  },
  { capture: true },
);
document.addEventListener("polled", showState);
document.addEventListener("visibilitychange", () => document.hidden || view.sources.forEach((source) => source.reload()));
setInterval(showState, 1000);
onhashchange = route;
route();
