package meterbook

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"
)

var (
	// ErrInvalid marks a setting, an event or a check that was refused before anything was sent.
	ErrInvalid = errors.New("meterbook: invalid")
	// ErrClosed says that the client has been closed.
	ErrClosed = errors.New("meterbook: the client is closed")
	// ErrSpoolFull says that the spool, its disk or the queue in memory has no room for the event.
	ErrSpoolFull = errors.New("meterbook: the spool is full")
	// ErrSpoolFailed says that the spool cannot be read or written.
	ErrSpoolFailed = errors.New("meterbook: the spool cannot be used")
	// ErrUnreachable says that the server gave no usable answer in time.
	ErrUnreachable = errors.New("meterbook: the server cannot be reached")
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// StatusError is an answer from the server, or from a proxy, that is not the one asked for.
type StatusError struct {
	Status int
	Detail string

	retryAfter time.Duration
}

func (e *StatusError) Error() string {
	return fmt.Sprintf("the server answered %d: %s", e.Status, e.Detail)
}

// UndeliveredError says that a client closed before the server had acknowledged all its events.
type UndeliveredError struct {
	Pending int64
	// Events is the only copy of them if the client had no disk. A spool keeps its own.
	Events []json.RawMessage
	// Cause is why delivery was failing, or else why the wait ended.
	Cause error
}

func (e *UndeliveredError) Error() string {
	fate := "stay in the spool"
	if e.Events != nil {
		fate = "were not delivered, and are on no disk"
	}
	return fmt.Sprintf("meterbook: %d events %s: %v", e.Pending, fate, e.Cause)
}

func (e *UndeliveredError) Unwrap() error { return e.Cause }
