package meterbook

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

func TestSettingsThatMakeNoSenseAreRefused(t *testing.T) {
	for _, config := range []Config{
		{Key: "key"}, {Key: "key", NoDisk: true, Spool: t.TempDir()}, {NoDisk: true}, {Key: "a\nb", NoDisk: true},
		{Key: "key", NoDisk: true, BatchSize: 10_001}, {Key: "key", NoDisk: true, CheckTimeout: -1},
	} {
		config.URL = newServer(t).URL
		_, err := New(config)
		wantError(t, err, ErrInvalid)
	}
}

func TestGoroutinesLoseAndDoubleNothingEvenAsTheClientCloses(t *testing.T) {
	for _, spool := range []string{"", t.TempDir()} {
		server := newServer(t)
		client := connect(t, server, Config{Spool: spool, BatchSize: 100})
		var taken sync.Map
		var trackers sync.WaitGroup
		for range 4 {
			trackers.Add(1)
			go func() {
				defer trackers.Done()
				for {
					id, err := client.Track(Event{Customer: "acme", Type: "use", Data: map[string]any{"note": strings.Repeat("x", 2_000)}})
					if errors.Is(err, ErrClosed) {
						return
					}
					taken.Store(must(id, err), true)
				}
			}()
		}
		eventually(t, func() bool { _, added := client.spool.own.counts(); return added > 2_000 })
		closeFully(t, client)
		trackers.Wait()
		events, _ := server.received()
		for i, event := range events {
			_, wasTaken := taken.LoadAndDelete(event.id)
			want(t, []any{event.number, wasTaken}, []any{int64(i + 1), true})
		}
		taken.Range(func(id, _ any) bool { t.Errorf("%s was lost", id); return false })
		want(t, server.lastBeat(), heartbeat{"2026-03-20T00:00:00Z", client.Producer(), int64(len(events)), true})
	}
}

func TestAnEventWithARequestIDDoesNotWaitForTheInterval(t *testing.T) {
	server := newServer(t)
	client := connect(t, server, Config{Spool: t.TempDir()})
	for n := range 3 {
		must(client.Track(Event{Customer: "acme", Type: "use", RequestID: "r"}))
		eventually(t, func() bool { return len(server.numbered()) == n+1 })
	}
}

func TestOnlyAReceiptEmptiesTheQueueAndItsProblemsAreReported(t *testing.T) {
	server, problems := newServer(t), []Problem{}
	answers := []string{"<html>", `{"accepted": 1, "duplicate": 0, "conflict": 1, "rejected": 0,
		"problems": [{"index": 1, "outcome": "conflict", "reason": "why"}]}`}
	server.meddleWith(func(w http.ResponseWriter, path string, body []byte) bool {
		if path != "/v1/events" || !bytes.Contains(body, []byte(`"b"`)) {
			return path == "/v1/events"
		}
		defer func() { answers = answers[1:] }()
		return answer(w, 200, answers[0])
	})
	client := connect(t, server, Config{OnProblem: func(problem Problem) {
		problems = append(problems, problem)
		panic("the caller's own bug")
	}})
	track(client, "a", "b")
	closeFully(t, client)
	want(t, len(problems), 1)
	want(t, []any{problems[0].Outcome, problems[0].Reason, valueOf(problems[0].Event)["id"]}, []any{"conflict", "why", "b"})
}

func TestABatchIsSplitForAProxyAndOneEventOverItsLimitIsSetAside(t *testing.T) {
	for _, spool := range []string{"", t.TempDir()} {
		server, large, problems := newServer(t), strings.Repeat("x", 500), []Problem{}
		server.meddleWith(func(w http.ResponseWriter, _ string, body []byte) bool {
			return len(body) > 300 && answer(w, 413, "")
		})
		client := connect(t, server, Config{Spool: spool, OnProblem: func(p Problem) { problems = append(problems, p) }})
		track(client, "a", "b", "c", large, "e", "f")
		closeFully(t, client)
		want(t, server.numbered(), []string{"1:a", "2:b", "3:c", "5:e", "6:f"})
		want(t, []any{len(problems), valueOf(problems[0].Event)["id"]}, []any{1, large})
		if spool != "" {
			want(t, string(must(os.ReadFile(filepath.Join(spool, "too-large.jsonl")))), string(problems[0].Event)+"\n")
		}
	}
}

func TestAHeartbeatVouchesOnlyUpToTheEarliestUndeliveredEvent(t *testing.T) {
	for _, spool := range []string{"", t.TempDir()} {
		server := newServer(t).refuse("/v1/events")
		client := connect(t, server, Config{Spool: spool, BatchSize: 1, HeartbeatInterval: time.Millisecond})
		track(client, "first")
		eventually(t, func() bool { return client.LastError() != nil })
		must(client.Track(Event{Customer: "acme", Type: "use", OccurredAt: march20.AddDate(0, 0, -10)}))
		eventually(t, func() bool { return server.lastBeat().At == "2026-03-09T23:59:59.999999Z" })
		server.refuse()
		eventually(t, func() bool {
			return server.lastBeat() == heartbeat{"2026-03-20T00:00:00Z", client.Producer(), 2, false}
		})
		wantError(t, client.LastError(), nil)
	}
}

func TestAHeartbeatThatFailsIsSeenAndHoldsUpNoEvent(t *testing.T) {
	client := connect(t, newServer(t).refuse("/v1/heartbeats"), Config{})
	track(client, "a")
	wantError(t, client.Flush(background), nil)
	eventually(t, func() bool { return client.LastError() != nil })
	want(t, strings.Contains(client.Close(background).Error(), "the close may wait"), true)
}

func TestWithNoDiskAClientIsNoProducerUntilItTracks(t *testing.T) {
	server := newServer(t).refuse("/v1/checks")
	checking := connect(t, server, Config{HeartbeatInterval: time.Millisecond})
	must(checking.Check(background, CheckRequest{Customer: "acme"}, Deny))
	closeFully(t, checking)
	want(t, server.lastBeat(), heartbeat{})

	tracking := connect(t, server, Config{})
	track(tracking, "a")
	eventually(t, func() bool { return server.lastBeat().Producer == tracking.Producer() })
	wantError(t, tracking.CloseForRestart(background), nil)
	want(t, server.lastBeat().Last, true)
}

func TestWithNoDiskCloseHandsBackWhatItCouldNotDeliver(t *testing.T) {
	client := connect(t, downServer(t), Config{})
	track(client, "a", "b")
	var undelivered *UndeliveredError
	want(t, errors.As(closeAtOnce(client), &undelivered), true)
	want(t, []any{undelivered.Pending, len(undelivered.Events), valueOf(undelivered.Events[1])["id"]}, []any{int64(2), 2, "b"})
	wantError(t, client.Flush(background), ErrClosed)
	wantError(t, client.Close(background), ErrClosed)
}

func TestAFullQueueRefusesAndKeepsWhatItHad(t *testing.T) {
	for _, spool := range []string{"", t.TempDir()} {
		server := downServer(t)
		client := connect(t, server, Config{Spool: spool, MaxSpoolBytes: 200})
		track(client, "a", "b")
		_, err := client.Track(Event{Customer: "acme", Type: "use", ID: "refused"})
		wantError(t, err, ErrSpoolFull)
		server.refuse()
		wantError(t, client.Flush(background), nil)
		track(client, "c")
		closeFully(t, client)
		want(t, server.numbered(), []string{"1:a", "2:b", "3:c"})
	}
}

func TestBackoffGrowsToHalfAMinute(t *testing.T) {
	want(t, realBackoff(1) <= 500*time.Millisecond, true)
	late := realBackoff(1_000)
	want(t, late >= 7*time.Second && late <= 30*time.Second, true)
}

func TestCheckNeedsAChoiceAndTellsACancelFromADeadline(t *testing.T) {
	client, request := connect(t, newServer(t).refuse("/v1/checks"), Config{}), CheckRequest{Customer: "acme"}
	_, err := client.Check(background, request, 0)
	wantError(t, err, ErrInvalid)

	late, cancel := context.WithDeadline(background, time.Time{})
	defer cancel()
	want(t, must(client.Check(late, request, Allow)).Reason, ReasonUnreachable)
	cancelled, cancel := context.WithCancel(background)
	cancel()
	_, err = client.Check(cancelled, request, Allow)
	wantError(t, err, context.Canceled)

	closeFully(t, client)
	_, err = client.Check(background, request, Allow)
	wantError(t, err, ErrClosed)
}

func TestCheckTriesAgainOnAStaleConnection(t *testing.T) {
	server, requests := newServer(t), 0
	server.meddleWith(func(w http.ResponseWriter, _ string, _ []byte) bool {
		if requests++; requests == 2 {
			panic(http.ErrAbortHandler)
		}
		return answer(w, 200, `{"allowed": true, "as_of": "2026-03-20T00:00:00Z"}`)
	})
	client := connect(t, server, Config{CheckTimeout: time.Minute})
	for range 2 {
		want(t, must(client.Check(background, CheckRequest{Customer: "acme"}, Deny)), Decision{Allowed: true, AsOf: march20})
	}
}
