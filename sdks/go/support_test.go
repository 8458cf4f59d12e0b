package meterbook

import (
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"
)

var (
	march20     = time.Date(2026, 3, 20, 0, 0, 0, 0, time.UTC)
	realBackoff = backoff
	background  = context.Background()
)

func TestMain(m *testing.M) {
	backoff = func(int) time.Duration { return 2 * time.Millisecond }
	os.Exit(m.Run())
}

type heartbeat struct {
	At, Producer string
	Sent         int64
	Last         bool
}

type delivered struct {
	producer string
	number   int64
	id       string
	json     json.RawMessage
}

// fakeServer takes events and heartbeats on loopback, unless `meddle` has answered.
type fakeServer struct {
	*httptest.Server
	mu     sync.Mutex
	meddle func(w http.ResponseWriter, path string, body []byte) (answered bool)
	events []delivered
	beats  []heartbeat
}

func newServer(t *testing.T) *fakeServer {
	server := &fakeServer{}
	server.Server = httptest.NewServer(server)
	t.Cleanup(server.Close)
	return server
}

func (s *fakeServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var reader io.Reader = r.Body
	if r.Header.Get("Content-Encoding") == "gzip" {
		reader = must(gzip.NewReader(reader))
	}
	body := must(io.ReadAll(reader))
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.meddle != nil && s.meddle(w, r.URL.Path, body) {
		return
	}
	if r.URL.Path == "/v1/heartbeats" {
		s.beats = append(s.beats, decode[heartbeat](body))
		return
	}
	events, first := decode[[]json.RawMessage](body), must(strconv.ParseInt(r.Header.Get("Meterbook-First"), 10, 64))
	for i, event := range events {
		id := decode[struct{ ID string }](event).ID
		s.events = append(s.events, delivered{r.Header.Get("Meterbook-Producer"), first + int64(i), id, event})
	}
	fmt.Fprintf(w, `{"accepted": %d, "duplicate": 0, "conflict": 0, "rejected": 0}`, len(events))
}

func (s *fakeServer) meddleWith(meddle func(w http.ResponseWriter, path string, body []byte) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.meddle = meddle
}

// refuse answers 503 on these paths, and on no others.
func (s *fakeServer) refuse(paths ...string) *fakeServer {
	s.meddleWith(func(w http.ResponseWriter, path string, _ []byte) bool {
		return slices.Contains(paths, path) && answer(w, 503, "down")
	})
	return s
}

func (s *fakeServer) received() ([]delivered, []heartbeat) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.events), slices.Clone(s.beats)
}

// numbered lists the events as "NUMBER:ID".
func (s *fakeServer) numbered() (listed []string) {
	events, _ := s.received()
	for _, event := range events {
		listed = append(listed, fmt.Sprintf("%d:%s", event.number, event.id))
	}
	return listed
}

func (s *fakeServer) lastBeat() (last heartbeat) {
	if _, beats := s.received(); len(beats) > 0 {
		last = beats[len(beats)-1]
	}
	return last
}

func answer(w http.ResponseWriter, status int, body string) bool {
	w.WriteHeader(status)
	io.WriteString(w, body)
	return true
}

func downServer(t *testing.T) *fakeServer {
	return newServer(t).refuse("/v1/events", "/v1/heartbeats")
}

// connect makes a client that does nothing by the clock, unless its config says so.
func connect(t *testing.T, server *fakeServer, config Config) *Client {
	t.Helper()
	config.URL, config.Key, config.NoDisk = server.URL, "key", config.Spool == ""
	config.Logger = slog.New(slog.NewTextHandler(io.Discard, nil))
	config.Clock = func() time.Time { return march20 }
	if config.HeartbeatInterval == 0 {
		config.HeartbeatInterval = time.Hour
	}
	config.FlushInterval = time.Hour
	client := must(New(config))
	t.Cleanup(func() { closeAtOnce(client) })
	return client
}

func closeAtOnce(client *Client) error {
	ended, cancel := context.WithCancel(background)
	cancel()
	return client.Close(ended)
}

func closeFully(t *testing.T, client *Client) {
	t.Helper()
	patient, cancel := context.WithTimeout(background, time.Minute)
	defer cancel()
	wantError(t, client.Close(patient), nil)
}

func track(client *Client, ids ...string) {
	for _, id := range ids {
		must(client.Track(Event{Customer: "acme", Type: "use", ID: id}))
	}
}

func eventually(t *testing.T, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !happened(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("it never happened")
		}
	}
}

func want[T any](t *testing.T, got, wanted T) {
	t.Helper()
	if !reflect.DeepEqual(got, wanted) {
		t.Fatalf("got %+v, want %+v", got, wanted)
	}
}

func wantError(t *testing.T, got, wanted error) {
	t.Helper()
	if !errors.Is(got, wanted) {
		t.Fatalf("got the error %v, want %v", got, wanted)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func decode[T any](content []byte) (value T) {
	err := json.Unmarshal(content, &value)
	return must(value, err)
}
