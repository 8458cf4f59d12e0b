// A producer for the tests in tests/sdks, with the protocol of the TypeScript SDK's driver.js.
// Its argument is the client's options. Each line of its input names a command and an argument,
// and each line of its output is a result.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"sync"
	"time"

	"meterbook"
)

// argument has the fields of the options, of an event and of a check.
type argument struct {
	URL, Key, Spool      string
	BatchSize            int
	FlushMs, HeartbeatMs int64

	Customer, Type, ID, RequestID string
	Data                          map[string]any
	OccurredAt                    time.Time

	Feature, Meter, Reserve, ReserveQuantity, WhenUnreachable string
	Dimensions                                                map[string]string
	ExpiresInMs                                               int64
}

var (
	client  *meterbook.Client
	choices = map[string]meterbook.WhenUnreachable{"allow": meterbook.Allow, "deny": meterbook.Deny, "throw": meterbook.ReturnError}

	mu       sync.Mutex
	now      = time.Date(2026, 3, 20, 0, 0, 0, 0, time.UTC)
	problems = [][]string{}
)

func main() {
	options := decode[argument]([]byte(os.Args[1]))
	var err error
	client, err = meterbook.New(meterbook.Config{
		URL: options.URL, Key: options.Key, Spool: options.Spool, NoDisk: options.Spool == "",
		BatchSize: options.BatchSize, CheckTimeout: time.Minute,
		FlushInterval: milliseconds(options.FlushMs), HeartbeatInterval: milliseconds(options.HeartbeatMs),
		Clock: func() time.Time {
			mu.Lock()
			defer mu.Unlock()
			return now
		},
		OnProblem: func(problem meterbook.Problem) {
			mu.Lock()
			defer mu.Unlock()
			problems = append(problems, []string{problem.Outcome, decode[argument](problem.Event).ID})
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	var line [2]json.RawMessage
	for input := json.NewDecoder(os.Stdin); input.Decode(&line) == nil; {
		result, err := run(decode[string](line[0]), line[1])
		if errors.Is(err, meterbook.ErrUnreachable) {
			result = map[string]string{"threw": "Unreachable"}
		} else if errors.Is(err, meterbook.ErrInvalid) || errors.As(err, new(*meterbook.StatusError)) {
			result = map[string]string{"threw": "Refused"}
		} else if err != nil {
			result = map[string]string{"threw": err.Error()}
		}
		say(result)
	}
}

func run(command string, given []byte) (any, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 90*time.Second)
	defer cancel()
	switch command {
	case "at":
		mu.Lock()
		defer mu.Unlock()
		now = decode[time.Time](given)
		return now, nil
	case "track":
		var ids []string
		for _, event := range decode[[]argument](given) {
			id, err := track(event)
			if err != nil {
				return nil, err
			}
			ids = append(ids, id)
		}
		return ids, nil
	case "trackForEver":
		for count, event := 1, decode[argument](given); ; count++ {
			if _, err := track(event); err != nil {
				return nil, err
			}
			say(count)
		}
	case "check":
		return check(ctx, decode[argument](given))
	case "release":
		asked := decode[argument](given)
		return client.Release(ctx, asked.Customer, asked.RequestID)
	case "flush":
		return client.Flush(ctx) == nil, nil
	case "close":
		return client.Close(ctx) == nil, nil
	case "producer":
		return client.Producer(), nil
	case "lastError":
		if err := client.LastError(); err != nil {
			return err.Error(), nil
		}
		return nil, nil
	case "problems":
		mu.Lock()
		defer mu.Unlock()
		return problems, nil
	}
	return nil, errors.New("there is no command " + command)
}

func track(e argument) (string, error) {
	return client.Track(meterbook.Event{
		Customer: e.Customer, Type: e.Type, Data: e.Data, ID: e.ID, RequestID: e.RequestID, OccurredAt: e.OccurredAt,
	})
}

func check(ctx context.Context, c argument) (any, error) {
	d, err := client.Check(ctx, meterbook.CheckRequest{
		Customer: c.Customer, Feature: c.Feature, Meter: c.Meter, Dimensions: c.Dimensions, Reserve: c.Reserve,
		ReserveQuantity: c.ReserveQuantity, RequestID: c.RequestID, ExpiresIn: milliseconds(c.ExpiresInMs),
	}, choices[c.WhenUnreachable])
	return map[string]any{
		"allowed": d.Allowed, "reason": orNull(d.Reason), "detail": orNull(d.Detail),
		"remaining": orNull(d.Remaining), "currency": orNull(d.Currency),
		"remainingQuantity": orNull(d.RemainingQuantity), "reservedUntil": orNull(d.ReservedUntil), "asOf": d.AsOf,
	}, err
}

func milliseconds(count int64) time.Duration { return time.Duration(count) * time.Millisecond }

func orNull[T comparable](value T) any {
	if value == *new(T) {
		return nil
	}
	return value
}

func decode[T any](content []byte) (value T) {
	decoder := json.NewDecoder(bytes.NewReader(content))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		log.Fatal(err)
	}
	return value
}

func say(result any) {
	if err := json.NewEncoder(os.Stdout).Encode(result); err != nil {
		log.Fatal(err)
	}
}
