// The console in Chromium, against the debug binary. SCREENSHOTS=DIR keeps a picture of each view.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, openSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { after, before, test } from "node:test";
import { chromium } from "playwright-core";

const BINARY = process.env.KEELMQ ?? "target/debug/keelmq";
const MARKUP = `<img src=x onerror="document.title='run'"><script>document.title='run'</script>`;
const data = mkdtempSync(`${tmpdir()}/keelmq-console`);
const env = { ...process.env, KEELMQ_SERVER: `unix:${data}/keelmq.sock` };
/** @type {string[]} */
const faults = [];
/** @type {import("node:child_process").ChildProcess} */
let broker;
/** @type {import("playwright-core").Browser} */
let browser;
/** @type {import("playwright-core").Page} */
let page;

/** @type {(args: string[], input?: string) => string} */
const keelmq = (args, input) => execFileSync(BINARY, args, { env, input, encoding: "utf8", stdio: "pipe", maxBuffer: 1 << 26 });

/** @type {(selector: string, text: string) => Promise<void>} */
const shows = (selector, text) => page.locator(selector, { hasText: text }).first().waitFor();

/** @param {string} name */
async function picture(name) {
  for (const colorScheme of process.env.SCREENSHOTS ? ["dark", "light"] : []) {
    await page.emulateMedia({ colorScheme });
    await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}-${colorScheme}.png` });
  }
}

before(async () => {
  const stdio = ["ignore", "pipe", openSync(`${data}/stderr`, "w")];
  broker = spawn(BINARY, ["serve", "--data", data, "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"], { stdio });
  await once(broker.stdout, "data", { signal: AbortSignal.timeout(60_000) });
  const [url] = readFileSync(`${data}/stderr`, "utf8").match(/http:\S+/);
  keelmq(["mqsc"], "DEF QL(ORDERS.BACKOUT)\nDEF QL(ORDERS) BOQNAME(ORDERS.BACKOUT)\nDEF QL(PAYMENTS) MAXDEPTH(60)");
  keelmq(["put", "ORDERS", "--body", MARKUP, "--correl-id", "<b>bold</b>"]);
  keelmq(["work", "ORDERS", "--count", "1", "--", "sh", "-c", "cat >&2; exit 65"]);
  keelmq(["put", "PAYMENTS"], "payment\n".repeat(60));
  keelmq(["user", "add", "admin", "--group", "mqm"], "open sesame");

  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
  page = await browser.newPage({ viewport: { width: 1280, height: 860 } });
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
  await page.goto(url);
});

after(async () => {
  await browser?.close();
  if (broker.kill()) await once(broker, "exit");
  rmSync(data, { recursive: true });
});

test("the overview has the findings, worst first, and follows the broker", async () => {
  await shows("#findings li:first-child", "PAYMENTS is full");
  await shows("#latency", "Log sync");
  keelmq(["get", "PAYMENTS"]);
  await shows("#queues tr:has-text('PAYMENTS')", "59");
  assert.match(await page.locator("#queues polyline").first().getAttribute("points"), /\S \S/);
  await picture("overview");
});

test("the keyboard alone browses messages, and their text stays text", async () => {
  await page.getByRole("link", { name: "ORDERS.BACKOUT" }).press("Enter");
  await shows("#messages", "<b>bold</b>");
  await picture("messages");
  await page.locator("#messages button").press("Enter");
  await shows("#body", MARKUP);
  await picture("message");
  await page.keyboard.press("Escape");
  await page.locator("#queue").fill("PAYMENTS");
  await page.keyboard.press("Enter");
  await shows("#pages", "1 to 50");
  await page.getByRole("button", { name: "Next" }).press("Enter");
  await shows("#pages", "51 to 59");
  assert.equal(await page.title(), "QM1 · keelmq");
});

test("an administrator signs in, replays dead letters and runs MQSC", async () => {
  await page.locator("#account").press("Enter");
  await page.locator("#user").fill("admin");
  await page.locator("#password").fill("wrong");
  await page.keyboard.press("Enter");
  await shows("#login-problem", "2035");
  await picture("sign-in");
  await page.locator("#password").fill("open sesame");
  await page.keyboard.press("Enter");
  await shows("#account", "Sign out admin");

  await page.getByRole("link", { name: "Dead letters" }).click();
  await shows("#dead-letters", "<img src=x");
  await picture("dead-letters");
  await page.getByRole("button", { name: "Replay" }).click();
  await shows("#replayed", "Replayed 1.");
  assert.equal(keelmq(["get", "ORDERS"]), `${MARKUP}\n`);

  await page.getByRole("link", { name: "MQSC" }).click();
  await page.locator("#command").fill("DISPLAY QLOCAL(PAYMENTS) CURDEPTH");
  await page.keyboard.press("Control+Enter");
  await shows("#output", "CURDEPTH(59)");
  await picture("mqsc");
});

test("10,000 queues make a short page, and the filter finds any", async () => {
  keelmq(["mqsc"], Array.from({ length: 10_000 }, (_, number) => `DEF QL(Q${number})\n`).join(""));
  await page.getByRole("link", { name: "Overview" }).click();
  await shows("#queue-count", "The first 100 of 10,00");
  assert.equal(await page.locator("#queues tbody tr").count(), 100);
  await page.locator("#filter").fill("q9876");
  await shows("#queues", "Q9876");
});

test("it says when the broker is gone, and has met no error and no other site", async () => {
  broker.kill();
  await shows("#problem", "does not answer");
  assert.deepEqual(faults, []);
});
