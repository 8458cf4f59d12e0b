// Sends 15.25 of usage through Stripe's own SDK: go run . stripe URL KEY CUSTOMER
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/stripe/stripe-go/v85"
)

func client(url, key string) *stripe.Client {
	config := &stripe.BackendConfig{URL: stripe.String(url)}
	return stripe.NewClient(key, stripe.WithBackends(stripe.NewBackendsWithConfig(config)))
}

func send(ctx context.Context, url, key, customer string) error {
	payload := func(value string) map[string]string {
		return map[string]string{"stripe_customer_id": customer, "value": value}
	}
	api, name := client(url, key), stripe.String("use")
	at := time.Date(2026, time.March, 10, 0, 0, 0, 0, time.UTC)
	_, err := api.V1BillingMeterEvents.Create(ctx, &stripe.BillingMeterEventCreateParams{
		EventName: name, Identifier: stripe.String("a"), Payload: payload("1.25"),
		Timestamp: stripe.Int64(at.Unix()),
	})
	if err != nil {
		return err
	}
	event := &stripe.V2BillingMeterEventCreateParams{
		EventName: name, Identifier: stripe.String("b"), Payload: payload("6"),
		Timestamp: &time.Time{},
	}
	if _, err = api.V2BillingMeterEvents.Create(ctx, event); err == nil {
		return errors.New("the unset time was accepted")
	}
	event.Timestamp = &at
	if _, err = api.V2BillingMeterEvents.Create(ctx, event); err != nil {
		return err
	}
	if _, err = api.V1BillingMeters.Retrieve(ctx, "mtr_1", nil); err == nil {
		return errors.New("an unknown route was taken for a success")
	}
	session, err := api.V2BillingMeterEventSessions.Create(ctx, nil)
	if err != nil {
		return err
	}
	stream := client(url, session.AuthenticationToken).V2BillingMeterEventStreams
	return stream.Create(ctx, &stripe.V2BillingMeterEventStreamCreateParams{
		Events: []*stripe.V2BillingMeterEventStreamCreateEventParams{
			{EventName: name, Identifier: stripe.String("c"), Payload: payload("8")},
		},
	})
}

func main() {
	url, key, customer := os.Args[2], os.Args[3], os.Args[4]
	if !strings.HasPrefix(url, "http://127.0.0.1:") {
		panic("the server must be on loopback")
	}
	if err := send(context.Background(), url, key, customer); err != nil {
		var refusal *stripe.Error
		if errors.As(err, &refusal) {
			fmt.Printf("failed with %d", refusal.HTTPStatusCode)
		}
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
