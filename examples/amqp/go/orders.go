// Sends one order and handles it, with go-amqp. Run it with `go run .`.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/Azure/go-amqp"
)

func run(ctx context.Context, url string) error {
	connection, err := amqp.Dial(ctx, url, nil)
	if err != nil {
		return err
	}
	defer connection.Close()
	session, err := connection.NewSession(ctx, nil)
	if err != nil {
		return err
	}

	sender, err := session.NewSender(ctx, "ORDERS", nil)
	if err != nil {
		return err
	}
	order := amqp.NewMessage([]byte("order 17"))
	order.ApplicationProperties = map[string]any{"amount": 120}
	// This returns once the order is on the broker's disk.
	if err := sender.Send(ctx, order, nil); err != nil {
		return err
	}

	options := amqp.ReceiverOptions{Filters: []amqp.LinkFilter{amqp.NewSelectorFilter("amount > 100")}}
	receiver, err := session.NewReceiver(ctx, "ORDERS", &options)
	if err != nil {
		return err
	}
	received, err := receiver.Receive(ctx, nil)
	if err != nil {
		return err
	}
	fmt.Println("Handled", string(received.GetData()))
	if err := receiver.AcceptMessage(ctx, received); err != nil {
		return err
	}
	// The broker answers this once the acknowledgement is on its disk.
	return receiver.Close(ctx)
}

func main() {
	url, isSet := os.LookupEnv("AMQP_URL")
	if !isSet {
		url = "amqp://localhost:1414"
	}
	if err := run(context.Background(), url); err != nil {
		log.Fatal(err)
	}
}
