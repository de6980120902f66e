"""The broker through Qpid Proton. `run` in this folder starts the broker and sets the environment."""

import json
import os
import subprocess
import unittest
import uuid
from pathlib import Path
from typing import Any

from proton import (
    Condition,
    ConnectionException,
    Delivery,
    Event,
    Message,
    SSLDomain,
    Timeout,
    int32,
    symbol,
    timestamp,
    ulong,
)
from proton.handlers import MessagingHandler, TransactionHandler
from proton.reactor import AtMostOnce, Container, Copy, DurableSubscription, Selector
from proton.utils import BlockingConnection, LinkDetached, SyncRequestResponse

URL = os.environ["AMQP_URL"]


def keelmq(*arguments: str) -> str:
    return subprocess.run([os.environ["KEELMQ"], *arguments], check=True, capture_output=True, text=True).stdout


def browse(queue: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in keelmq("browse", queue, "--json").splitlines()]


class ProtonTest(unittest.TestCase):
    def setUp(self) -> None:
        self.queue = "PY." + uuid.uuid4().hex.upper()
        self.back = self.queue + ".BACK"
        keelmq("mqsc", "-e", f"DEFINE QLOCAL({self.queue}) BOQNAME({self.back})\nDEFINE QLOCAL({self.back})")
        self.connection = BlockingConnection(URL, timeout=20)
        self.addCleanup(self.connection.close)
        self.sender = self.connection.create_sender(self.queue)

    def test_a_message_with_the_defaults_is_persistent_and_keeps_its_exact_types(self) -> None:
        properties = {"i": int32(1), "u": ulong(2), "s": symbol("x"), "t": timestamp(3), "id": uuid.uuid4(), "n": None}
        sent = Message(id=uuid.uuid4(), body={"lines": [1, 2]}, properties=properties, annotations={symbol("x-a"): 1})
        self.sender.send(sent)
        stored = browse(self.queue)[0]
        self.assertTrue(stored["persistent"] and stored["amqp_body"])
        self.assertEqual(stored["properties"]["id"], str(properties["id"]))

        got = self.connection.create_receiver(self.queue, options=Selector("u = 2 AND s = 'x'")).receive()
        self.assertEqual((got.id, got.body, got.annotations), (sent.id, sent.body, sent.annotations))
        self.assertEqual(repr(got.properties), repr(properties))

    def test_each_outcome_has_its_meaning(self) -> None:
        self.sender.send(Message(body="order"))
        receiver = self.connection.create_receiver(self.queue)

        def settle(state: Any, **fields: Any) -> int:
            count = receiver.receive().delivery_count
            delivery = receiver.fetcher.unsettled[0]
            for name, value in fields.items():
                setattr(delivery.local, name, value)
            receiver.settle(state)
            return int(count)

        self.assertEqual(settle(Delivery.RELEASED), 0)
        self.assertEqual(settle(Delivery.MODIFIED), 0)
        self.assertEqual(settle(Delivery.MODIFIED, failed=True), 0)
        self.assertEqual(settle(Delivery.MODIFIED, annotations={symbol("x-opt-retry-after"): 50}), 1)
        self.assertEqual(settle(Delivery.REJECTED, condition=Condition("app:bad", "no such customer")), 2)
        receiver.close()
        dead = browse(self.back)[0]
        self.assertEqual((dead["backout_count"], dead["retry_count"], dead["last_error"]), (1, 1, "no such customer"))

    def test_a_browser_takes_nothing_and_a_presettled_receiver_takes_all(self) -> None:
        self.sender.send(Message(body="a"))
        self.assertEqual(self.connection.create_receiver(self.queue, name="copy", options=Copy()).receive().body, "a")
        self.assertEqual(self.connection.create_receiver(self.queue, options=AtMostOnce()).receive().body, "a")
        self.assertEqual(browse(self.queue), [])

    def test_a_refusal_names_its_cause(self) -> None:
        with self.assertRaisesRegex(LinkDetached, "2459.*character 8"):
            self.connection.create_receiver(self.queue, options=Selector("amount 5"))
        forged = self.sender.send(Message(user_id=b"root"), error_states=[])
        self.assertEqual((forged.remote_state, forged.remote.condition.name), (Delivery.REJECTED, "amqp:unauthorized-access"))

    def test_a_settled_delivery_without_bytes_as_after_a_reconnect_leaves_the_link_open(self) -> None:
        empty = self.sender.link.delivery("again")
        self.sender.link.advance()
        empty.settle()
        self.sender.send(Message(body="next"))
        self.assertEqual([message["body"] for message in browse(self.queue)], ["next"])

    def test_a_dynamic_source_takes_a_reply_from_the_command_line(self) -> None:
        reply = '"$KEELMQ" put "$KEELMQ_REPLY_TO" --correl-id "$KEELMQ_CORREL_ID" --body answer >&2'
        command = [os.environ["KEELMQ"], "work", self.back, "--count", "1", "--", "sh", "-c", reply]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL):
            answer = SyncRequestResponse(self.connection, self.back).call(Message(body="question"))
        self.assertEqual(bytes(answer.body), b"answer")

    def test_a_durable_subscription_outlives_a_detach_and_ends_with_a_close(self) -> None:
        topic = f"topic://{self.queue}"
        self.connection.create_receiver(topic, name="kept", options=DurableSubscription()).link.detach()
        self.connection.create_sender(None).send(Message(address=topic, body="news"))
        receiver = self.connection.create_receiver(topic, name="kept", options=DurableSubscription())
        self.assertEqual(receiver.receive().body, "news")
        receiver.close()
        with self.assertRaises(Timeout):
            self.connection.create_receiver(topic, name="kept", options=DurableSubscription()).receive(timeout=0.1)

    def test_external_takes_the_user_from_the_certificate_and_is_offered_only_with_one(self) -> None:
        folder = Path(os.environ["KEELMQ_SERVER"].removeprefix("unix:")).with_name("tls")
        folder.mkdir()
        new = "openssl req -x509 -newkey rsa:2048 -nodes -keyout {0}.key -out {0}.crt -subj /CN={0}"
        signed = " -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
        for command in [new.format("ca"), new.format("tls") + signed, new.format("billing") + signed]:
            subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        rule = "SET CHLAUTH(SECURE) TYPE(SSLPEERMAP) SSLPEER('CN=billing') MCAUSER('billing')"
        keelmq("mqsc", "-e", f"DEFINE CHANNEL(SECURE) CHLTYPE(SVRCONN)\n{rule}\nREFRESH SECURITY")
        domain = SSLDomain(SSLDomain.MODE_CLIENT)
        domain.set_credentials(str(folder / "billing.crt"), str(folder / "billing.key"), None)
        domain.set_trusted_ca_db(str(folder / "ca.crt"))
        domain.set_peer_authentication(SSLDomain.VERIFY_PEER)
        secure_url = URL.replace("amqp:", "amqps:")
        secure = BlockingConnection(secure_url, ssl_domain=domain, allowed_mechs="EXTERNAL", virtual_host="channel:SECURE", sni="tls")
        secure.create_sender(self.queue).send(Message(body="x"))
        secure.close()
        self.assertEqual(browse(self.queue)[0]["user"], "billing")
        with self.assertRaisesRegex(ConnectionException, "Authentication failed"):
            BlockingConnection(URL, allowed_mechs="EXTERNAL")

    def test_a_rollback_counts_and_a_commit_moves(self) -> None:
        self.sender.send(Message(body="order"))
        Container(Mover(self.queue, self.back)).run()
        self.assertEqual(browse(self.queue), [])
        self.assertEqual([message["body"] for message in browse(self.back)], ["after 1 backout"])


class Mover(MessagingHandler, TransactionHandler):
    """Moves one message in a transaction, after rolling the first attempt back."""

    def __init__(self, source: str, target: str) -> None:
        super().__init__(prefetch=0, auto_accept=False)
        self.source = source
        self.target = target

    def on_start(self, event: Event) -> None:
        self.container = event.container
        self.connection = event.container.connect(URL, reconnect=False)
        self.receiver = event.container.create_receiver(self.connection, self.source)
        self.sender = event.container.create_sender(self.connection, self.target)
        self.on_transaction_aborted(event)

    def on_transaction_aborted(self, event: Event) -> None:
        self.container.declare_transaction(self.connection, handler=self)

    def on_transaction_declared(self, event: Event) -> None:
        self.transaction = event.transaction
        self.receiver.flow(1)

    def on_message(self, event: Event) -> None:
        count = event.message.delivery_count
        self.transaction.send(self.sender, Message(body=f"after {count} backout"))
        self.transaction.accept(event.delivery)
        if count == 0:
            self.transaction.abort()
        else:
            self.transaction.commit()

    def on_transaction_committed(self, event: Event) -> None:
        self.connection.close()


if __name__ == "__main__":
    unittest.main()
