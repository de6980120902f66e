// Sends one order and handles it, with rhea: `npm install rhea`.

import { once } from "node:events";
import rhea from "rhea";

const { hostname: host, port } = new URL(process.env.AMQP_URL ?? "amqp://localhost:1414");
const connection = rhea.connect({ host, port: Number(port) });

const sender = connection.open_sender("ORDERS");
await once(sender, "sendable");
sender.send({ body: "order 17", application_properties: { amount: 120 } });
// The order is on the broker's disk once it is accepted.
await once(sender, "accepted");

const source = { address: "ORDERS", filter: rhea.filter.selector("amount > 100") };
const receiver = connection.open_receiver({ source, autoaccept: false });
const [{ message, delivery }] = await once(receiver, "message");
console.log("Handled", message.body);
delivery.accept();
connection.close();
