package meterbook

import (
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

const (
	requestTimeout = 30 * time.Second
	syncInterval   = time.Second
)

// backoff gives the wait after some failures in a row. Tests shorten it.
var backoff = func(failures int) time.Duration {
	longest := min(250*time.Millisecond<<min(failures, 10), 30*time.Second)
	return longest/4 + rand.N(longest*3/4)
}

// sender empties a spool into the server, on a goroutine of its own.
type sender struct {
	config Config
	api    *api
	spool  *spool

	wake      chan struct{} // there is something to send
	lastTry   chan struct{} // the client is closing, so cut a backoff short
	stopping  chan struct{}
	abort     context.CancelFunc
	running   sync.WaitGroup
	lastError atomic.Pointer[error]

	batchSize int // less than the setting after a 413
	beatDue   time.Time
	beatError error
	zipper    *gzip.Writer
}

func startSender(config Config, api *api, spool *spool) *sender {
	ctx, abort := context.WithCancel(context.Background())
	s := &sender{
		config: config, api: api, spool: spool, abort: abort, batchSize: config.BatchSize,
		wake: make(chan struct{}, 1), lastTry: make(chan struct{}, 1), stopping: make(chan struct{}),
	}
	s.lastError.Store(new(error))
	s.adopt()
	s.running.Add(2)
	go s.run(ctx)
	go s.keepSynced()
	return s
}

func signal(channel chan struct{}) {
	select {
	case channel <- struct{}{}:
	default:
	}
}

func (s *sender) run(ctx context.Context) {
	defer s.running.Done()
	for failures, goOn := 0, true; goOn; {
		more, err := s.step(ctx)
		if ctx.Err() != nil {
			return
		}
		failing := cmp.Or(err, s.beatError)
		s.lastError.Store(&failing)
		switch {
		case err != nil:
			failures++
			goOn = s.backOff(err, failures)
		case more:
			failures, goOn = 0, s.sleep(0, nil)
		default:
			failures, goOn = 0, s.sleep(min(s.config.FlushInterval, s.config.HeartbeatInterval), s.wake)
		}
	}
}

func (s *sender) backOff(err error, failures int) bool {
	s.warn("delivery failed, and will be tried again", err)
	var refusal *StatusError
	if errors.As(err, &refusal) && !s.sleep(refusal.retryAfter, nil) {
		return false
	}
	return s.sleep(backoff(failures), s.lastTry)
}

// sleep says whether the sender is to go on.
func (s *sender) sleep(duration time.Duration, wake <-chan struct{}) bool {
	timer := time.NewTimer(duration)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-wake:
	case <-s.stopping:
	}
	select {
	case <-s.stopping:
		return false
	default:
		return true
	}
}

// step sends a heartbeat if one is due, and a batch from each queue.
func (s *sender) step(ctx context.Context) (more bool, err error) {
	if !s.isProducer() {
		return false, nil
	}
	// First, so that the source waits for this producer even if its events cannot get in.
	if now := time.Now(); !now.Before(s.beatDue) {
		s.beatDue = now.Add(s.config.HeartbeatInterval)
		s.adopt()
		s.beatError = s.beat(ctx, s.spool.own, false)
		s.warn("a heartbeat failed", s.beatError)
	}
	for _, q := range s.spool.queues() {
		left, failure := s.deliver(ctx, q)
		more, err = more || left, cmp.Or(err, failure)
		// Only once the server waits for this client in the adopted producer's place.
		if sent, added := q.counts(); q != s.spool.own && sent == added && s.beatError == nil {
			if s.beatError = s.beat(ctx, q, true); s.beatError == nil {
				s.warn("an adopted spool could not be closed", s.spool.release(q, true))
			}
		}
	}
	return more, err
}

// isProducer is false for a client with no disk that has tracked nothing. It holds no close.
func (s *sender) isProducer() bool {
	_, added := s.spool.own.counts()
	return added > 0 || !s.config.NoDisk
}

func (s *sender) beat(ctx context.Context, q *queue, last bool) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	at := rfc3339(s.spool.vouchable(s.config.Clock))
	sent, _ := q.counts()
	answer, err := s.api.postJSON(ctx, "v1/heartbeats", map[string]any{"at": at, "producer": q.producer, "sent": sent, "last": last})
	if err == nil && answer.status != http.StatusOK {
		return answer.asError()
	}
	return err
}

func (s *sender) adopt() {
	s.warn("what another client left cannot be delivered", s.spool.adopt())
}

// keepSynced is apart from run, which may wait a long time for the server.
func (s *sender) keepSynced() {
	defer s.running.Done()
	for !s.config.NoDisk && s.sleep(syncInterval, nil) {
		s.warn("a power cut could lose events", s.spool.own.sync())
	}
}

// stop lets a request finish until ctx ends. A heartbeat that was abandoned could reach the
// server after the sign-off, and undo it.
func (s *sender) stop(ctx context.Context) {
	defer s.abort()
	defer context.AfterFunc(ctx, s.abort)()
	close(s.stopping)
	s.running.Wait()
}

// leave sends the last heartbeats of a sender that has stopped with nothing left, and closes
// its queues. An adopted producer always signs off.
func (s *sender) leave(ctx context.Context, signOff bool) (err error) {
	for _, q := range s.spool.queues() {
		last := signOff || q != s.spool.own
		if s.isProducer() {
			if failure := s.beat(ctx, q, last); failure != nil {
				last = false
				err = errors.Join(err, fmt.Errorf("meterbook: every event is delivered, but the close may wait for the producer %s: %w", q.producer, failure))
			}
		}
		err = errors.Join(err, s.spool.release(q, last))
	}
	return err
}

func (s *sender) warn(message string, err error) {
	if err != nil {
		s.config.Logger.Warn(message, "error", err)
	}
}
