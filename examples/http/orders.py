"""Puts an order, and works through the queue under leases.

Usage: python3 orders.py http://localhost:9443
"""

import sys
import uuid
from http import HTTPStatus
from http.client import HTTPResponse
from urllib.request import Request, urlopen


def post(url: str, body: bytes = b"", headers: dict[str, str] | None = None) -> HTTPResponse:
    common = {"ibm-mq-rest-csrf-token": "any", "Content-Type": "text/plain;charset=utf-8"}
    response: HTTPResponse = urlopen(Request(url, body, common | (headers or {})), timeout=60)
    return response


def handle(order: bytes) -> None:
    print("Handled", order.decode())


def main(broker: str) -> None:
    # With this id, the put may be sent again if its answer is lost.
    once = {"keelmq-dedup-id": str(uuid.uuid4())}
    post(f"{broker}/ibmmq/rest/v3/messaging/qmgr/QM1/queue/ORDERS/message", b"order 17", once).close()

    while True:
        with post(f"{broker}/keelmq/v1/queues/ORDERS/leases?wait=100") as taken:
            if taken.status == HTTPStatus.NO_CONTENT:
                return
            order, lease = taken.read(), f"{broker}/keelmq/v1/leases/{taken.headers['keelmq-lease']}"
        try:
            handle(order)
        except ValueError as malformed:
            post(f"{lease}/reject", str(malformed).encode()).close()
        except OSError as outage:
            post(f"{lease}/retry", str(outage).encode()).close()
        else:
            post(f"{lease}/ack").close()


if __name__ == "__main__":
    main(sys.argv[1])
