// The broker through go-amqp. `run` in the folder above starts the broker and sets the environment.
package clients

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/Azure/go-amqp"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func keelmq(arguments ...string) string {
	return string(must(exec.Command(os.Getenv("KEELMQ"), arguments...).Output()))
}

// Runs the definitions, and opens a session that lasts until the test ends.
func open(t *testing.T, mqsc string, options *amqp.ConnOptions) (context.Context, *amqp.Session) {
	keelmq("mqsc", "-e", mqsc)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	t.Cleanup(cancel)
	connection := must(amqp.Dial(ctx, os.Getenv("AMQP_URL"), options))
	t.Cleanup(func() { connection.Close() })
	return ctx, must(connection.NewSession(ctx, nil))
}

func TestAMessageWithTheDefaultsIsPersistentAndArrivesUnchanged(t *testing.T) {
	ctx, session := open(t, "DEFINE QLOCAL(GO.PLAIN)", nil)
	sent := &amqp.Message{
		Data:                  [][]byte{[]byte("one"), []byte("two")},
		Properties:            &amqp.MessageProperties{MessageID: uint64(7)},
		ApplicationProperties: map[string]any{"small": uint8(1), "ratio": float32(0.5)},
	}
	check(must(session.NewSender(ctx, "GO.PLAIN", nil)).Send(ctx, sent, nil))
	if stored := keelmq("browse", "GO.PLAIN", "--json"); !strings.Contains(stored, `"persistent":true`) {
		t.Fatal(stored)
	}

	// In this mode, accepting returns once the broker has synced the removal.
	options := amqp.ReceiverOptions{SettlementMode: amqp.ReceiverSettleModeSecond.Ptr()}
	receiver := must(session.NewReceiver(ctx, "GO.PLAIN", &options))
	got := must(receiver.Receive(ctx, nil))
	check(receiver.AcceptMessage(ctx, got))
	if !reflect.DeepEqual([]any{got.Data, got.Properties, got.ApplicationProperties}, []any{sent.Data, sent.Properties, sent.ApplicationProperties}) {
		t.Fatalf("%+v", got)
	}
	if left := keelmq("browse", "GO.PLAIN"); left != "" {
		t.Fatal(left)
	}
}

func TestTheLimitOfTheChannelThatTheHostNameChoosesApplies(t *testing.T) {
	mqsc := "DEFINE QLOCAL(GO.SMALL)\nDEFINE CHANNEL(GO.SVRCONN) CHLTYPE(SVRCONN) MAXMSGL(32768)"
	ctx, session := open(t, mqsc, &amqp.ConnOptions{HostName: "channel:GO.SVRCONN", SASLType: amqp.SASLTypeAnonymous()})
	sender := must(session.NewSender(ctx, "GO.SMALL", nil))
	for _, length := range []int{40_000, 3 << 20} {
		var refusal *amqp.Error
		err := sender.Send(ctx, amqp.NewMessage(make([]byte, length)), nil)
		if !errors.As(err, &refusal) || refusal.Condition != amqp.ErrCondMessageSizeExceeded || !strings.Contains(refusal.Description, "GO.SVRCONN") {
			t.Fatal(err)
		}
	}
	check(sender.Send(ctx, amqp.NewMessage([]byte("fits")), nil))
}

func TestAConsumerIsToldWhenItsQueueIsDeleted(t *testing.T) {
	ctx, session := open(t, "DEFINE QLOCAL(GO.UNUSED)", nil)
	owner := must(session.NewSender(ctx, "", &amqp.SenderOptions{DynamicAddress: true}))
	receiver := must(session.NewReceiver(ctx, owner.Address(), nil))
	check(owner.Close(ctx))
	if _, err := receiver.Receive(ctx, nil); err == nil || !strings.Contains(err.Error(), "Q_DELETED") {
		t.Fatal(err)
	}
}
