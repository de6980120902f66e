#!/usr/bin/env bash
# Puts an order, takes it under a lease, and acknowledges it. Usage: orders.sh http://localhost:9443
set -euo pipefail
mq() { curl --silent --show-error --fail-with-body --header 'ibm-mq-rest-csrf-token: any' "$@"; }
order=$(mktemp)
trap 'rm "$order"' EXIT

mq "$1/ibmmq/rest/v3/messaging/qmgr/QM1/queue/ORDERS/message" \
    --header 'Content-Type: text/plain' --data-binary 'order 17'

lease=$(mq -X POST "$1/keelmq/v1/queues/ORDERS/leases?wait=5000" --output "$order" --write-out '%header{keelmq-lease}')
echo "Handled $(cat "$order")"
mq -X POST "$1/keelmq/v1/leases/$lease/ack"
