// A queue's page: finding, reading and putting messages, and acting on them.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { PASSWORD, brokerWith, lines, openConsole, reject } from "./support.js";

const MARKUP = `<img src=x onerror="document.title='run'"><script>document.title='run'</script>`;
const QUEUES = "DEF QL(ORDERS) MAXDEPTH(999999)\nDEF QL(OTHER)";
const order = (number) =>
  JSON.stringify({ body: `{"order":${number},"sku":"A-${number % 7}"}`, key: `customer-${number}`, correl_id: `cart-${number}`, properties: { amount: number } });

test("a queue's page has its findings, plots, settings and handles, and its switches work", async (context) => {
  const broker = await brokerWith(context, "DEF QL(ORDERS) MAXDEPTH(8) DESCR('Web orders')");
  broker.run(["put", "ORDERS", "--json"], lines(8, order));
  broker.keepRunning(["get", "ORDERS", "--correl-id", "none", "--wait", "10m"]);
  const { page, shows, button, confirm, picture } = await openConsole(context, broker, "overview", "admin");
  await page.getByRole("link", { name: "ORDERS" }).press("Enter");
  await shows(".findings", "ORDERS is full");
  await shows(".settings", "Web orders");
  await shows("tr:has-text('keelmq get')", "Native");
  // The broker has kept the time before the page was opened.
  assert.equal(await page.locator(".plot").first().locator("rect title").last().textContent().then((tip) => tip.split("\n")[1]), "Messages: 8");
  assert.deepEqual(await page.locator(".plot .y-axis").first().locator("span").allTextContents(), ["8", "4", "0"]);
  await picture("queue");

  await button("Inhibit puts").click();
  await confirm("Inhibit puts", "AMQ8008I");
  await shows(".title", "puts inhibited");
  assert.throws(() => broker.run(["put", "ORDERS", "--body", "x"]), /2051/);
  await button("Allow puts").click();
  await confirm("Allow puts", "AMQ8008I");
  await button("Inhibit gets").click();
  await confirm("Inhibit gets", "AMQ8008I");
  assert.throws(() => broker.run(["get", "ORDERS"]), /2016/);
});

test("one order of 5,000 is found by each of its fields", async (context) => {
  const broker = await brokerWith(context, QUEUES);
  const ids = broker.run(["put", "ORDERS", "--json"], lines(5000, order)).split("\n");
  const { page, shows, picture } = await openConsole(context, broker, "queue/ORDERS");
  await shows(".messages", '"order":50,');
  assert.equal(new Set(await page.locator(".messages .link").allTextContents()).size, 50);
  const searches = [["text", '"order":4321,', 4321], ["id", ids[4321], 4322], ["correl_id", "cart-4323", 4323], ["key", "customer-4324", 4324], ["selector", "amount = 4325", 4325]];
  const search = async (by, value) => {
    await page.getByLabel("Search by").selectOption(by);
    await page.getByLabel("Search for").fill(value);
    await page.keyboard.press("Enter");
  };
  for (const [by, value, number] of searches) {
    await search(by, value);
    await shows(".messages", `"order":${number},`);
    assert.equal(await page.locator(".messages tbody tr").count(), 1);
  }
  await picture("search");
  const shortId = await page.locator(".messages .link").textContent();
  await search("selector", "amount = = 1");
  await shows("section .problem", "2459");
  await search("id", shortId);
  await shows(".messages", '"order":4325,');
});

test("a long search shows its progress, and can be cancelled and continued", async (context) => {
  const broker = await brokerWith(context, QUEUES);
  broker.run(["put", "ORDERS"], lines(300, (number) => `order ${number}`));
  const { page, shows, button } = await openConsole(context, broker, "queue/ORDERS");
  // A deep queue, played by a broker that finds ten messages in one request, and then takes its time.
  await page.route(/messages\?.*value=order/, (route) => {
    if (route.request().url().includes("after=0&")) route.continue({ url: route.request().url().replace("limit=50", "limit=10") });
  });
  await page.getByLabel("Search for").fill("order");
  await page.keyboard.press("Enter");
  await shows("[role=status]:has(progress)", "and found 10.");
  await button("Cancel").click();
  await shows("[role=status]", "was cancelled");
  await page.unrouteAll({ behavior: "ignoreErrors" });
  await button("Next").click();
  await shows(".messages tbody tr:first-child", /order 11$/);
});

test("Next skips nothing on a queue that is being drained, and a reload keeps the place", async (context) => {
  const broker = await brokerWith(context, QUEUES);
  broker.run(["put", "ORDERS"], lines(120, (number) => `order ${number}`));
  const { page, shows, button } = await openConsole(context, broker, "queue/ORDERS");
  await shows(".messages", "order 50");
  broker.run(["get", "ORDERS", "--count", "30"]);
  await button("Next").click();
  await shows(".messages tbody tr:first-child", /order 51$/);
  await page.reload();
  await shows(".messages tbody tr:first-child", /order 51$/);
  await button("Previous").click();
  await shows(".messages tbody tr:first-child", /order 31$/);
});

test("any body is read whole, as text, JSON or hex, and text stays text", async (context) => {
  const broker = await brokerWith(context, QUEUES);
  const binary = Buffer.from(Array.from({ length: 3_000_000 }, (_, index) => index % 251));
  broker.run(["put", "ORDERS", "--body", MARKUP, "--correl-id", "<b>bold</b>"]);
  broker.run(["put", "ORDERS", "--body", '{"id":12345678901234567890,"note":"a, b: {c}","lines":[{"sku":"A-1"}],"tags":[]}']);
  broker.run(["put", "ORDERS", "--file", "-"], binary);
  broker.run(["put", "ORDERS", "--file", "-"], `${"é".repeat(600_000)}the end`);
  const { page, dialog, shows, button, picture } = await openConsole(context, broker, "queue/ORDERS");
  await shows(".messages", "<b>bold</b>");
  await shows(".messages", "hex 00 01 02");
  const open = async (index) => {
    await page.keyboard.press("Escape");
    await page.locator(".messages .link").nth(index).press("Enter");
  };
  await open(0);
  await shows("dialog pre", MARKUP);
  await open(1);
  const formatted = '{\n  "id": 12345678901234567890,\n  "note": "a, b: {c}",\n  "lines": [\n    {\n      "sku": "A-1"\n    }\n  ],\n  "tags": []\n}';
  assert.equal(await dialog.locator("pre").textContent(), formatted);
  await picture("message-json");
  await open(2);
  await shows("dialog pre", "00000010 10 11 12");
  await picture("message-hex");
  const [download] = await Promise.all([page.waitForEvent("download"), button("Download 3 MB").click()]);
  assert.ok(readFileSync(await download.path()).equals(binary));
  await open(3);
  await button("Last").click();
  await shows("dialog pre", "éthe end");
  assert.equal(await page.title(), "QM1 · keelmq");
});

test("a test message is put once, with its fields", async (context) => {
  const broker = await brokerWith(context, QUEUES);
  const { dialog, shows, button, picture } = await openConsole(context, broker, "queue/ORDERS");
  await button("Put a message").click();
  await dialog.getByLabel("Body").fill("Grüße");
  await dialog.getByLabel("Key").fill("Zoë");
  await dialog.getByLabel("Properties").fill("amount;120;integer");
  await picture("put");
  await button("Put", dialog).dblclick();
  await shows("dialog", "The message is on ORDERS.");
  await shows(".messages", "Grüße");
  const { key, properties } = JSON.parse(broker.run(["browse", "ORDERS", "--json"]));
  assert.deepEqual([key, properties], ["Zoë", { amount: 120 }]);
});

test("move and clear touch only the messages that they showed", async (context) => {
  const broker = await brokerWith(context, QUEUES);
  broker.run(["put", "ORDERS"], lines(200, String));
  const { page, dialog, shows, button, confirm, picture } = await openConsole(context, broker, "queue/ORDERS");
  const answer = async (queue) => {
    await dialog.getByLabel("To which queue").fill(queue);
    await page.keyboard.press("Enter");
  };
  for (const index of [1, 3]) await page.locator(".messages tbody input").nth(index).check();
  await button("Move").click();
  await answer("MISSING");
  await shows("dialog .problem", "2085");
  await button("Close").click();
  await button("Move").click();
  await answer("OTHER");
  await confirm("Move", "Moved 2 of 2 messages.");
  assert.equal(broker.run(["get", "OTHER", "--all"]), "2\n4\n");

  await button("Clear").click();
  await shows("dialog", "Clear 198 messages on ORDERS");
  await picture("confirm");
  broker.run(["put", "ORDERS", "--body", "late", "--priority", "9"]);
  const [request] = await Promise.all([page.waitForRequest(/console\/plans\//), confirm("Clear", "Discarded 198 of 198 messages.")]);
  assert.equal((await page.request.fetch(request)).status(), 409);
  assert.equal((await page.request.post(request.url(), { headers: { "ibm-mq-rest-csrf-token": "" } })).status(), 410);

  await button("Move all").click();
  await answer("OTHER");
  await confirm("Move", "Moved 1 of 1 message.");
  assert.equal(broker.run(["get", "OTHER", "--all"]), "late\n");
});

test("dead letters and parked messages appear by themselves, and a double click replays one group once", async (context) => {
  const script = "DEF QL(FAILED)\nDEF QL(INVOICES) BOQNAME(FAILED)\nDEF QL(ORDERS) BOQNAME(FAILED)\nDEF QL(PAYMENTS)\nALTER QMGR DEADQ(' ')";
  const broker = await brokerWith(context, script);
  const { page, dialog, shows, button, confirm, picture } = await openConsole(context, broker, "dead-letters");
  await shows("section", "There are no dead letters");
  for (const queue of ["INVOICES", "ORDERS", "PAYMENTS"]) {
    broker.run(["put", queue], `${MARKUP}\nsecond\nthird\n`);
    reject(broker, queue, 3);
  }
  broker.mqsc("ALTER QL(INVOICES) BOQNAME(' ')\nALTER QL(ORDERS) BOQNAME(' ')");
  await shows("tr:has-text('parked') td", /^3$/);
  await shows("tr:has-text('ORDERS')", "<img src=x");
  await picture("dead-letters");

  await button("Replay").first().dblclick();
  await shows("dialog", "Replay 3 messages on FAILED");
  assert.equal(broker.depth("FAILED"), 6);
  await button("Replay", dialog).dblclick();
  await shows("dialog", "Replayed 3 of 3 messages.");
  await button("Close").click();
  assert.deepEqual(["FAILED", "INVOICES"].map(broker.depth), [3, 3]);

  await button("Discard", page.locator("tr:has-text('parked')")).click();
  await confirm("Discard", "Discarded 3 of 3");
  assert.equal(broker.depth("PAYMENTS"), 0);
  await page.locator("tr:has-text('ORDERS')").getByRole("link", { name: "Show" }).click();
  await page.getByLabel("Search for").fill("rejected");
  await page.keyboard.press("Enter");
  await page.waitForURL(/value=rejected/);
  await page.locator(".messages tr:has-text('second') input").check();
  await button("Replay").click();
  await confirm("Replay", "Replayed 1 of 1");
  await page.getByLabel("Choose all").check();
  await shows("label", "2 chosen");
  await button("Replay to").click();
  await dialog.getByLabel("To which queue").fill("PAYMENTS");
  await button("Continue").click();
  await confirm("Replay", "Replayed 2 of 2");
  assert.deepEqual([broker.run(["get", "ORDERS", "--all"]), broker.depth("PAYMENTS")], ["second\n", 2]);
});

test("a user who may only browse signs in and reads, and can change nothing", async (context) => {
  const broker = await brokerWith(context, QUEUES);
  broker.run(["put", "ORDERS", "--body", "secret order"]);
  broker.run(["user", "add", "ann", "--group", "readers"], PASSWORD);
  broker.mqsc("SET AUTHREC OBJTYPE(QMGR) GROUP('readers') AUTHADD(CONNECT)\nSET AUTHREC PROFILE(ORDERS) OBJTYPE(QUEUE) GROUP('readers') AUTHADD(BROWSE)");
  const { page, dialog, shows, button, signIn } = await openConsole(context, broker);
  await shows("#warning", "Sign in to use this broker.");
  await signIn("ann");
  await shows("#account", "Sign out ann");
  await shows("main .quiet", /You may not see this.*2035/);
  await page.getByLabel("Filter queues").fill("ORDERS");
  await page.keyboard.press("Enter");
  await shows(".messages", "secret order");
  await button("Clear").click();
  await shows("dialog .problem", "2035");
  await button("Close").click();
  await button("Put a message").click();
  await button("Put", dialog).click();
  await shows("dialog .problem", "2035");
  assert.equal(broker.depth("ORDERS"), 1);
  broker.run(["user", "remove", "ann"]);
  await shows("#warning", "The login of ann no longer works.");
});

test("a request that the browser repeats runs once, and a plan spares what has changed or could overtake", async (context) => {
  const broker = await brokerWith(context, `${QUEUES}\nDEF QL(NARROW) MAXMSGL(10)\nDEF QM(MODEL) DEFTYPE(PERMDYN)\nALTER QMGR DEADQ(' ')`);
  const { page, dialog, shows, button, confirm } = await openConsole(context, broker, "queue/ORDERS");
  await page.route(/\/message$/, (route) => route.fetch().then(() => route.continue()));
  await button("Put a message").click();
  await button("Put", dialog).click();
  await shows("dialog .problem", "may or may not have taken effect");
  assert.equal(broker.depth("ORDERS"), 1);

  reject(broker, "ORDERS", 1);
  await page.goto(`${broker.url}#dead-letters`);
  await button("Discard").click();
  await shows("dialog", "Discard 1 message");
  broker.run(["replay", "ORDERS"]);
  await confirm("Discard", "Discarded 0 of 1");

  broker.run(["put", "ORDERS"], "this one is too long\nlast\n");
  await page.goto(`${broker.url}#queue/ORDERS`);
  await button("Move all").click();
  await dialog.getByLabel("To which queue").fill("NARROW");
  await button("Continue").click();
  await confirm("Move", "Moved 1 of 3");
  assert.deepEqual(["ORDERS", "NARROW"].map(broker.depth), [2, 1]);

  await page.goto(`${broker.url}#queue/MODEL`);
  await shows(".problem", "model queue");
});
