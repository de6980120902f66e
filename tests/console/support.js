// Starts brokers of the debug binary, and opens their consoles in Chromium. SCREENSHOTS=DIR keeps pictures of the pages.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, openSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { after } from "node:test";
import { chromium } from "playwright-core";

export const BINARY = process.env.KEELMQ ?? "target/debug/keelmq";
export const PASSWORD = "open sesame";
const [WIDE, NARROW] = [{ width: 1280, height: 860 }, { width: 375, height: 740 }];

/** @typedef {import("node:test").TestContext} Context */
/** @typedef {Awaited<ReturnType<typeof startBroker>>} Broker */

const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
after(() => browser.close());

/** @type {(context: Context, program: import("node:child_process").ChildProcess) => void} */
function killAfter(context, program) {
  context.after(async () => program.kill("SIGKILL") && (await once(program, "exit")));
}

/** It lives until the test ends. @param {Context} context @param {string[]} args */
export async function startBroker(context, args = []) {
  const data = mkdtempSync(`${tmpdir()}/keelmq-console`);
  const stdio = ["ignore", "pipe", openSync(`${data}/stderr`, "w")];
  const server = spawn(BINARY, ["serve", "--data", data, "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", ...args], { stdio });
  killAfter(context, server);
  context.after(() => rmSync(data, { recursive: true }));
  const [ready] = await once(server.stdout, "data", { signal: AbortSignal.timeout(60_000) });
  const env = { ...process.env, KEELMQ_SERVER: `unix:${data}/keelmq.sock` };
  /** @type {(args: string[], input?: string | Buffer) => string} */
  const run = (args, input) => execFileSync(BINARY, args, { env, input, encoding: "utf8", stdio: "pipe", maxBuffer: 1 << 28 });
  return {
    server,
    port: Number(String(ready).match(/:(\d+)\s*$/)?.[1]),
    url: readFileSync(`${data}/stderr`, "utf8").match(/http:\S+/)[0],
    run,
    /** @param {string} script */
    mqsc: (script) => run(["mqsc"], script),
    /** @param {string} queue */
    depth: (queue) => JSON.parse(run(["mqsc", "--json"], `DISPLAY QLOCAL(${queue}) CURDEPTH`)).objects[0].curdepth,
    /** Runs a command until the test ends. @param {string[]} args */
    keepRunning: (args) => killAfter(context, spawn(BINARY, args, { env, stdio: "ignore" })),
  };
}

/** A broker with these objects, and with the administrator `admin`. @param {Context} context @param {string} script */
export async function brokerWith(context, script, args = []) {
  const broker = await startBroker(context, args);
  broker.mqsc(script);
  broker.run(["user", "add", "admin", "--group", "mqm"], PASSWORD);
  return broker;
}

/** The test fails if the page throws, or calls another site. @param {Context} context @param {{url: string}} broker */
export async function openConsole(context, { url }, hash = "", user = "") {
  const window = await browser.newContext({ viewport: WIDE, permissions: ["clipboard-read"] });
  const page = await window.newPage();
  /** @type {string[]} */
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("request", (request) => request.url().replace(/^blob:/, "").startsWith(url) || faults.push(request.url()));
  context.after(async () => {
    await window.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(`${url}#${hash}`);

  const dialog = page.locator("dialog");
  /** @type {(name: string, within?: import("playwright-core").Locator | import("playwright-core").Page) => import("playwright-core").Locator} */
  const button = (name, within = page) => within.getByRole("button", { name, exact: true });
  const tools = {
    page,
    dialog,
    button,
    /** @param {string} title */
    card: (title) => page.getByRole("region", { name: title, exact: true }),
    /** @type {(selector: string, text: string | RegExp) => Promise<void>} */
    shows: (selector, text) => page.locator(selector, { hasText: text }).first().waitFor(),
    /** @param {string} name */
    async signIn(name, password = PASSWORD) {
      if ((await dialog.count()) === 0) await page.locator("#account").click();
      await dialog.getByLabel("User", { exact: true }).fill(name);
      await dialog.getByLabel("Password").fill(password);
      await page.keyboard.press("Enter");
    },
    /** Confirms the open dialog, and closes it once it has this result. @param {string} verb @param {string} result */
    async confirm(verb, result) {
      await button(verb, dialog).click();
      await tools.shows("dialog [role=status]", result);
      await button("Close", dialog).click();
    },
    /** Checks that a phone's screen does not scroll sideways. @param {string} name */
    async picture(name) {
      for (const [width, viewport] of Object.entries({ narrow: NARROW, wide: WIDE })) {
        await page.setViewportSize(viewport);
        const tooWide = (all) => all.filter((one) => one.scrollWidth > one.clientWidth).map((one) => one.tagName);
        const scrolling = await page.locator("html, dialog, .scroll").evaluateAll(tooWide);
        for (const colorScheme of process.env.SCREENSHOTS ? ["dark", "light"] : []) {
          await page.emulateMedia({ colorScheme });
          await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}-${width}-${colorScheme}.png`, fullPage: (await dialog.count()) === 0 });
        }
        assert.deepEqual(scrolling, [], `${name} scrolls sideways on a ${width} screen`);
      }
    },
  };
  if (user) {
    await tools.signIn(user);
    await tools.shows("#account", `Sign out ${user}`);
  }
  return tools;
}

/** @type {(count: number, line: (number: number) => string) => string} */
export const lines = (count, line) => Array.from({ length: count }, (_, number) => `${line(number + 1)}\n`).join("");

/** Makes a worker reject so many messages, with their bodies as its error. @type {(broker: Broker, queue: string, count: number) => void} */
export function reject(broker, queue, count) {
  broker.run(["work", queue, "--count", String(count), "--", "sh", "-c", "cat >&2; exit 65"]);
}
