// Package meterbook reports usage to a Meterbook server, and asks it whether a customer may go on.
package meterbook

import (
	"cmp"
	"context"
	"errors"
	"time"
)

const (
	closeTimeout     = 10 * time.Second
	leastSignOffTime = time.Second
)

// Client records usage at once and delivers it in the background. It is safe for concurrent use.
// Make one, keep it for the life of the process, and Close it.
type Client struct {
	config Config
	api    *api
	spool  *spool
	sender *sender
}

// New opens the spool and starts to deliver what it holds. It does not wait for the server.
func New(config Config) (*Client, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	api, err := newAPI(config)
	if err != nil {
		return nil, err
	}
	spool, err := openSpool(config)
	if err != nil {
		return nil, err
	}
	return &Client{config, api, spool, startSender(config, api, spool)}, nil
}

// Track puts an event in the spool, and gives its id. If it fails, the event was not taken.
//
// It takes no context, since it never waits for the network, and usage must be recorded even
// when the request that caused it has been cancelled.
func (c *Client) Track(event Event) (id string, err error) {
	if err := event.validate(); err != nil {
		return "", err
	}
	data, err := encodeData(event.Data)
	if err != nil {
		return "", err
	}
	number, err := c.spool.own.add(func(number int64) (built record, err error) {
		if event.OccurredAt.IsZero() {
			event.OccurredAt = c.config.Clock()
		}
		built = record{number: number, micros: event.OccurredAt.UnixMicro()}
		id, built.json, err = event.encode(data, c.Producer(), number)
		return built, err
	})
	if err != nil {
		return "", err
	}
	// A request's event ends its reservation, and with no disk the first makes this a producer.
	if event.RequestID != "" || number%int64(c.config.BatchSize) == 0 || (number == 1 && c.config.NoDisk) {
		signal(c.sender.wake)
	}
	return id, nil
}

// Flush waits until the server has all that was tracked so far, or until ctx ends.
func (c *Client) Flush(ctx context.Context) error {
	targets := map[*queue]int64{}
	for _, q := range c.spool.queues() {
		_, targets[q] = q.counts()
	}
	signal(c.sender.wake)
	for q, number := range targets {
		if err := q.await(ctx, number, c.sender.stopping); err != nil {
			return errors.Join(err, c.LastError())
		}
	}
	return nil
}

// Close delivers what is left and signs the producer off, so that no close waits for it. It waits
// until ctx ends, or 10 s if ctx has no deadline. If events remain, the error is an
// *UndeliveredError.
func (c *Client) Close(ctx context.Context) error { return c.close(ctx, true) }

// CloseForRestart is Close without the sign-off: periods stay open until the next client on this
// spool vouches for them. With NoDisk there is no such client, so it is the same as Close.
func (c *Client) CloseForRestart(ctx context.Context) error { return c.close(ctx, c.config.NoDisk) }

func (c *Client) close(ctx context.Context, signOff bool) error {
	if !c.spool.own.seal() {
		return ErrClosed
	}
	if c.config.Transport == nil {
		defer c.api.http.CloseIdleConnections()
	}
	if _, ok := ctx.Deadline(); !ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, closeTimeout)
		defer cancel()
	}
	c.sender.adopt()
	signal(c.sender.lastTry)
	flushError := c.Flush(ctx)

	// A sign-off gets a moment even if ctx has ended, since without one the close would wait.
	grace := leastSignOffTime
	if deadline, _ := ctx.Deadline(); ctx.Err() == nil {
		grace = max(grace, time.Until(deadline))
	}
	leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), grace)
	defer cancel()
	if flushError != nil {
		c.sender.abort()
	}
	c.sender.stop(leaving)
	pending := c.Pending()
	if pending == 0 {
		return c.sender.leave(leaving, signOff)
	}
	var err error = &UndeliveredError{pending, c.spool.own.onlyCopies(), cmp.Or(c.LastError(), flushError, ErrClosed)}
	c.config.Logger.Error("the client closed with events undelivered", "error", err)
	for _, q := range c.spool.queues() {
		err = errors.Join(err, c.spool.release(q, false))
	}
	return err
}

// Producer gives the name that the server knows this client's events by.
func (c *Client) Producer() string { return c.spool.own.producer }

// Pending gives the number of events that the server has yet to acknowledge.
func (c *Client) Pending() int64 { return c.spool.pending() }

// LastError says why delivery is failing, or is nil if it is not.
func (c *Client) LastError() error { return *c.sender.lastError.Load() }
