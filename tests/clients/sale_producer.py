"""Sends orders of 40 KB with Proton's defaults, and prints the number of each one that the broker confirms.

After a lost connection it sends the unconfirmed ones again, and their deduplication ids keep that from doubling any.
"""

import sys

from proton import Event, Message
from proton.handlers import MessagingHandler
from proton.reactor import Container

WINDOW = 50


class Producer(MessagingHandler):
    def __init__(self, url: str, count: int) -> None:
        super().__init__()
        self.url = url
        self.unsent = list(reversed(range(count)))
        self.in_flight: dict[str, int] = {}

    def on_start(self, event: Event) -> None:
        event.container.create_sender(event.container.connect(self.url), "ORDERS")

    def on_sendable(self, event: Event) -> None:
        while self.unsent and event.sender.credit and len(self.in_flight) < WINDOW:
            order = self.unsent.pop()
            properties = {"order": order, "keelmq_dedup_id": str(order)}
            delivery = event.sender.send(Message(body="x" * 40_000, properties=properties))
            self.in_flight[delivery.tag] = order

    def on_accepted(self, event: Event) -> None:
        if event.delivery.tag in self.in_flight:
            print(self.in_flight.pop(event.delivery.tag), flush=True)
        self.on_sendable(event)
        if not self.unsent and not self.in_flight:
            event.connection.close()

    def on_rejected(self, event: Event) -> None:
        # After a reconnect Proton repeats each unconfirmed delivery without its bytes, and the broker rejects those.
        if event.delivery.tag in self.in_flight:
            sys.exit(str(event.delivery.remote.condition))

    def on_disconnected(self, event: Event) -> None:
        self.unsent.extend(self.in_flight.values())
        self.in_flight.clear()


Container(Producer(sys.argv[1], int(sys.argv[2]))).run()
