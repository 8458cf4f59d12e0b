package meterbook

import (
	"cmp"
	"encoding/json"
	"log/slog"
	"net/http"
	"time"
)

// Config holds a client's settings. It needs URL, Key, and either Spool or NoDisk.
type Config struct {
	URL string
	Key string

	// Spool is a folder on a local disk that outlives the process. Processes that use the same
	// key may share it.
	Spool string
	// NoDisk keeps events in memory instead. Those not yet delivered are lost with the process.
	NoDisk bool
	// MaxSpoolBytes bounds the undelivered events. The default is 1 GiB, or 64 MiB with NoDisk.
	MaxSpoolBytes int64

	// BatchSize is the number of events at which a batch is sent. The default is 1,000.
	BatchSize int
	// FlushInterval is how long a batch that is not full waits. The default is 1 s.
	FlushInterval time.Duration
	// HeartbeatInterval is the time between heartbeats. The default is 15 s.
	HeartbeatInterval time.Duration
	// CheckTimeout bounds the whole of a Check or a Release. The default is 2 s.
	CheckTimeout time.Duration

	// OnProblem is called on the sender's goroutine, so it must not call Flush or Close.
	OnProblem func(Problem)
	// AllowHTTP allows plain HTTP to a host other than loopback.
	AllowHTTP bool
	// Transport replaces the client's own, as for a private certificate authority.
	Transport http.RoundTripper
	// Logger defaults to slog.Default().
	Logger *slog.Logger
	// Clock stamps events and heartbeats. The default is time.Now.
	Clock func() time.Time
}

// Problem is an event that will not be billed as it was sent.
type Problem struct {
	Outcome string // "conflict" or "rejected"
	Reason  string
	Event   json.RawMessage // nil if it was damaged on disk
}

const largestBatch = 10_000

func (c Config) withDefaults() (Config, error) {
	if (c.Spool != "") == c.NoDisk {
		return c, invalid("set either Spool or NoDisk")
	}
	if c.BatchSize < 0 || c.BatchSize > largestBatch {
		return c, invalid("BatchSize must be from 1 to 10,000")
	}
	if c.MaxSpoolBytes < 0 || min(c.FlushInterval, c.HeartbeatInterval, c.CheckTimeout) < 0 {
		return c, invalid("sizes and intervals cannot be negative")
	}
	if c.NoDisk {
		c.MaxSpoolBytes = cmp.Or(c.MaxSpoolBytes, 64<<20)
	}
	c.MaxSpoolBytes = cmp.Or(c.MaxSpoolBytes, 1<<30)
	c.BatchSize = cmp.Or(c.BatchSize, 1_000)
	c.FlushInterval = cmp.Or(c.FlushInterval, time.Second)
	c.HeartbeatInterval = cmp.Or(c.HeartbeatInterval, 15*time.Second)
	c.CheckTimeout = cmp.Or(c.CheckTimeout, 2*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default()).With("logger", "meterbook")
	if c.Clock == nil {
		c.Clock = time.Now
	}
	return c, nil
}
