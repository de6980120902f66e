// The overview, the pages about objects and connections, MQSC, the login, and what happens when the broker fails.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { test } from "node:test";
import rhea from "rhea";
import { BINARY, PASSWORD, brokerWith, lines, openConsole, startBroker } from "./support.js";

test("ten findings leave the queues in view, and a redraw keeps the selection and the focus", async (context) => {
  const broker = await brokerWith(context, `${lines(10, (number) => `DEF QL(FULL.${number}) MAXDEPTH(1)`)}DEF QL(ORDERS)`);
  for (let number = 1; number <= 10; number++) broker.run(["put", `FULL.${number}`, "--body", "x"]);
  const { page, card, shows, picture } = await openConsole(context, broker);
  await shows(".findings li:first-child", "is full");
  await shows("summary", /\d+ more/);
  assert.ok((await card("Queues").locator("tbody tr").first().boundingBox()).y < 700);
  await picture("overview");

  await page.locator("summary").click();
  const command = await page.locator(".findings code").first().textContent();
  await page.locator(".findings .copy").first().click();
  assert.equal(await page.evaluate(() => navigator.clipboard.readText()), command);

  await page.getByRole("link", { name: "ORDERS" }).focus();
  await page.locator(".totals dd").last().evaluate((uptime) => getSelection().selectAllChildren(uptime));
  const selected = await page.evaluate(() => String(getSelection()));
  broker.run(["put", "ORDERS"], "a\n".repeat(4999));
  broker.mqsc("CLEAR QL(FULL.1)\nCLEAR QL(FULL.2)");
  await shows("tr:has-text('ORDERS')", "4,999");
  await shows("tr:has(a:text-is('FULL.2')) td:nth-child(2)", /^0$/);
  assert.deepEqual(await page.evaluate(() => [String(getSelection()), document.activeElement.textContent, document.querySelector("details").open]), [selected, "ORDERS", true]);
});

test("10,000 queues come a page at a time, and the filter finds any", async (context) => {
  const broker = await brokerWith(context, lines(10_000, (number) => `DEF QL(Q${number})`));
  const { page, card, shows, button } = await openConsole(context, broker);
  await shows(".pages", "1 to 50 of 10,000");
  await button("Next").click();
  await shows(".pages", "51 to 100 of 10,000");
  assert.equal(await card("Queues").locator("tbody tr").count(), 50);
  await page.getByLabel("Filter queues").fill("q9876");
  await shows("tbody", "Q9876");
  await page.reload();
  await shows("tbody", "Q9876");
});

test("a channel shows its cause, and is pinged, stopped and started", async (context) => {
  const partner = await brokerWith(context, "DEF QL(Q)", ["--name", "QM2"]);
  const broker = await brokerWith(context, `DEF QL(QM2) USAGE(XMITQ)\nDEF CHL(TO.QM2) CHLTYPE(SDR) XMITQ(QM2) CONNAME('127.0.0.1(${partner.port})')\nSTART CHL(TO.QM2)`);
  const { page, shows, button, confirm, picture } = await openConsole(context, broker, "channels", "admin");
  const row = "tr:has(td:text-is('TO.QM2'))";
  await shows(row, /RETRYING.*TO\.QM2/);
  await picture("channels");
  partner.mqsc("DEF CHL(TO.QM2) CHLTYPE(RCVR)");
  await button("Ping").click();
  await shows("dialog pre", "complete");
  await button("Close").click();
  await button("Stop", page.locator(row)).click();
  await confirm("Stop", "accepted");
  await shows(row, "STOPPED");
  await button("Start", page.locator(row)).click();
  await confirm("Start", "accepted");
  await shows(row, "RUNNING");
  await page.getByRole("link", { name: "Connections" }).click();
  await shows("tr:has-text('TO.QM2')", "to it");
});

test("topics, subscriptions and the connections of every protocol are listed", async (context) => {
  const broker = await brokerWith(context, "DEF QL(ORDERS)\nDEF QL(AUDIT)");
  const { page, shows, button, confirm, picture } = await openConsole(context, broker, "topics", "admin");
  await shows("section", "There are no subscriptions.");
  broker.mqsc("DEF TOPIC(PRICES) TOPICSTR('prices/fruit')\nDEF SUB(ALL.PRICES) TOPICSTR('prices/#') DEST(AUDIT)");
  await shows("tr:has-text('prices/fruit')", "PRICES");
  await shows("tr:has-text('ALL.PRICES')", "AUDIT");
  await picture("topics");

  broker.keepRunning(["get", "ORDERS", "--wait", "10m", "--no-reconnect"]);
  const amqp = rhea.create_container({ id: "billing" }).connect({ host: "127.0.0.1", port: broker.port, reconnect: false });
  amqp.on("disconnected", () => {});
  amqp.open_receiver("ORDERS");
  const waiting = { method: "POST", headers: { "ibm-mq-rest-csrf-token": "" } };
  fetch(`${broker.url}keelmq/v1/queues/AUDIT/leases?wait=60000`, waiting).catch(() => {});
  await page.getByRole("link", { name: "Connections" }).click();
  for (const [protocol, queue] of [["Native", "ORDERS"], ["AMQP", "ORDERS"], ["HTTP", "AUDIT"]]) await shows(`tr:has(td:text-is('${protocol}'))`, queue);
  await picture("connections");
  await button("Disconnect", page.locator("tr:has-text('keelmq get')")).click();
  await confirm("Disconnect", "AMQ");
  await page.locator("tr:has-text('keelmq get')").waitFor({ state: "detached" });
});

test("any member shows its group, and a follower names the leader", async (context) => {
  const folder = mkdtempSync(`${tmpdir()}/keelmq-group`);
  context.after(() => rmSync(folder, { recursive: true }));
  execFileSync(BINARY, ["group", "key", `${folder}/key`]);
  // Nothing else binds this address, so a port that is free stays free.
  const host = `127.200.${(process.pid >> 8) % 256}.${process.pid % 256}`;
  const held = [0, 1, 2].map(() => createServer().listen(0, host));
  await Promise.all(held.map((server) => once(server, "listening")));
  const list = held.map((server, index) => `mq-${index}=${host}:${server.address().port}`).join(",");
  await Promise.all(held.map((server) => once(server.close(), "close")));
  const members = await Promise.all(
    [0, 1, 2].map((index) => startBroker(context, ["--members", list, "--member", `mq-${index}`, "--group-key", `${folder}/key`, "--segment-size", "1MB"])),
  );
  const { page, shows, picture } = await openConsole(context, members[1], "group");
  await shows("tr:has-text('mq-0')", "leader");
  await shows(".findings", "Nothing needs attention.");
  members[2].server.kill();
  await shows("tr:has-text('mq-2')", "unreachable");
  await picture("group");
  await page.getByRole("link", { name: "Overview" }).click();
  await shows("#warning", "The leader is mq-0");
});

test("MQSC runs once, asks before it removes, and never shows an old result", async (context) => {
  const broker = await brokerWith(context, "DEF QL(ORDERS)");
  broker.run(["put", "ORDERS", "--body", "x"]);
  const { page, shows, button, confirm, picture } = await openConsole(context, broker, "mqsc", "admin");
  const [script, log] = [page.getByLabel("MQSC commands"), page.getByRole("log")];
  let runs = 0;
  page.on("request", (request) => request.url().endsWith("/mqsc") && runs++);
  await script.fill("DEFINE QLOCAL(NEW)\nDISPLAY QLOCAL(ORDERS) CURDEPTH");
  await button("Run").dblclick({ delay: 150 });
  await shows("[role=log]", "CURDEPTH(1)");
  await picture("mqsc");
  await script.fill("clear ql(ORDERS)");
  await page.keyboard.press("Control+Enter");
  await button("Cancel").click();
  assert.deepEqual([runs, broker.depth("ORDERS"), await log.textContent()], [1, 1, ""]);
  await button("Run").click();
  await confirm("Run", "AMQ8022I");

  await page.getByRole("link", { name: "Group" }).click();
  await shows("main", "This is a single broker.");
  await page.getByRole("link", { name: "MQSC" }).click();
  assert.equal(await log.textContent(), "");
  await script.fill("DEFINE QLOCAL(FIRST)");
  await button("Run").click();
  await shows("[role=log]", "AMQ8006I");
  broker.server.kill("SIGKILL");
  await script.fill("DEFINE QLOCAL(SECOND)");
  await button("Run").click();
  await shows("[role=log] .problem", "does not answer");
  assert.doesNotMatch(await log.textContent(), /AMQ8006I/);
});

test("a hung broker brings a warning into view, with the age of the figures", async (context) => {
  const broker = await brokerWith(context, lines(50, (number) => `DEF QL(Q${number})`));
  const { page, shows, picture } = await openConsole(context, broker);
  await shows("#age", "Updated just now");
  await page.getByRole("link", { name: "All channels" }).scrollIntoViewIfNeeded();
  broker.server.kill("SIGSTOP");
  await shows("#age", /Updated \d+ s ago/);
  await shows("#warning", /did not answer within 8 s. What is shown here is \d+ s old/);
  assert.equal((await page.locator("#warning").boundingBox()).y, 0);
  await picture("hung");
  broker.server.kill("SIGCONT");
  await page.locator("#warning").waitFor({ state: "hidden" });
});

test("the login can be cancelled, explains a refusal, is what it says it is, and says when it stops working", async (context) => {
  const broker = await brokerWith(context, "DEF QL(Q)");
  const { page, dialog, shows, button, signIn, picture } = await openConsole(context, broker);
  await signIn("admin", "wrong");
  await shows("dialog .problem", "The user name or the password is wrong");
  await picture("sign-in");
  await button("Cancel").click();
  await dialog.waitFor({ state: "detached" });

  // The first try's refusal is held back until the second has succeeded.
  const held = new Promise((resolve) => page.route(/session/, resolve, { times: 1 }));
  await signIn("admin", "wrong again");
  const first = await held;
  await signIn("admin");
  await shows("#account", "Sign out admin");
  await first.continue().catch(() => {});
  const request = await page.waitForRequest(/overview/);
  assert.equal(request.headers().authorization, `Basic ${btoa(`admin:${PASSWORD}`)}`);

  broker.mqsc("DELETE USER('admin')");
  await shows("#warning", "The login of admin no longer works.");
  await shows("#account", "Sign in");
  await shows("dialog", "Sign in");
});
