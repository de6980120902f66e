// The broker through rhea. `run` in this folder starts the broker and sets the environment.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { on, once } from "node:events";
import { test } from "node:test";
import rhea from "rhea";

const { hostname: host, port } = new URL(process.env.AMQP_URL);
const timeout = 60_000;

/** @type {(...args: string[]) => string} */
const keelmq = (...args) => execFileSync(process.env.KEELMQ, args, { encoding: "utf8", maxBuffer: 1 << 26 });

/**
 * Defines a queue, and connects until the test ends.
 * @type {(context: import("node:test").TestContext, queue: string, options?: object) => rhea.Connection}
 */
function connect(context, queue, options = {}) {
  keelmq("mqsc", "-e", `DEFINE QLOCAL(${queue})`);
  const connection = rhea.create_container().connect({ host, port: Number(port), reconnect: false, ...options });
  context.after(() => connection.close());
  return connection;
}

/** @type {(connection: rhea.Connection, queue: string, messages: rhea.Message[]) => Promise<void>} */
async function sendAll(connection, queue, messages) {
  const sender = connection.open_sender(queue);
  await once(sender, "sendable");
  const accepted = on(sender, "accepted");
  messages.forEach((message) => sender.send(message));
  for (let count = 0; count < messages.length; count++) await accepted.next();
}

test("more messages than a session's window arrive in order", { timeout }, async (context) => {
  const connection = connect(context, "JS.MANY", { session_buffer_size: { incoming: 16, outgoing: 2048 } });
  await sendAll(connection, "JS.MANY", Array.from({ length: 1000 }, (_, body) => ({ body })));
  assert.equal(JSON.parse(keelmq("browse", "JS.MANY", "--json", "--count", "1")).persistent, true);
  const messages = on(connection.open_receiver("JS.MANY"), "message");
  for (let expected = 0; expected < 1000; expected++) assert.equal((await messages.next()).value[0].message.body, expected);
});

test("a long body crosses small frames", { timeout }, async (context) => {
  const connection = connect(context, "JS.LONG", { max_frame_size: 512 });
  const bytes = randomBytes(3 << 20);
  await sendAll(connection, "JS.LONG", [{ body: rhea.message.data_section(bytes), footer: { sum: 1 } }]);
  assert.equal(JSON.parse(keelmq("browse", "JS.LONG", "--json")).body_base64, bytes.toString("base64"));
  const [{ message }] = await once(connection.open_receiver("JS.LONG"), "message");
  assert.ok(message.body.content.equals(bytes));
  assert.deepEqual(message.footer, { sum: 1 });
});

test("a drain sends all that is ready and then ends", { timeout }, async (context) => {
  const connection = connect(context, "JS.DRAIN");
  await sendAll(connection, "JS.DRAIN", Array.from({ length: 30 }, () => ({ body: "x" })));
  const receiver = connection.open_receiver({ source: "JS.DRAIN", credit_window: 0, autoaccept: false });
  let received = 0;
  receiver.on("message", () => received++);
  receiver.add_credit(100);
  receiver.drain_credit();
  await once(receiver, "receiver_drained");
  assert.equal(received, 30);
});

test("heartbeats keep a quiet connection open", { timeout }, async (context) => {
  const connection = connect(context, "JS.QUIET", { idle_time_out: 500 });
  keelmq("put", "JS.QUIET", "--body", "late", "--delay", "2500ms");
  const [{ message }] = await once(connection.open_receiver("JS.QUIET"), "message");
  assert.equal(message.body.content.toString(), "late");
});
