"""Sends one order and handles it, with Qpid Proton: `pip install python-qpid-proton`."""

import os

from proton import Message
from proton.reactor import Selector
from proton.utils import BlockingConnection

connection = BlockingConnection(os.environ.get("AMQP_URL", "amqp://localhost:1414"))

# This returns once the order is on the broker's disk.
connection.create_sender("ORDERS").send(Message(body="order 17", properties={"amount": 120}))

receiver = connection.create_receiver("ORDERS", options=Selector("amount > 100"))
print("Handled", receiver.receive(timeout=10).body)
receiver.accept()
connection.close()
