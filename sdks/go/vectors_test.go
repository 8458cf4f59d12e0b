package meterbook

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// vector has the fields of every kind of case in sdks/vectors.json.
type vector struct {
	Name, Why, ID, Header, URL, Events, Failure, Outcome string
	Unless, Contains                                     []string
	Event, Wire, Check, Body, Answer                     json.RawMessage
	Status, Seconds                                      int
	Receipt, Released, OK                                bool
	AllowHTTP                                            bool `json:"allow_http"`
}

var (
	vectors = decode[map[string]json.RawMessage](must(os.ReadFile("../vectors.json")))
	choices = map[string]WhenUnreachable{"allow": Allow, "deny": Deny, "raise": ReturnError}
)

func eachVector(t *testing.T, section string, test func(*testing.T, vector)) {
	cases := decode[[]vector](vectors[section])
	want(t, len(cases) > 0, true)
	for _, v := range cases {
		if !slices.Contains(v.Unless, "go") {
			t.Run(v.Name+v.Header+v.URL, func(t *testing.T) { test(t, v) })
		}
	}
}

// valueOf reads JSON with exact numbers, and makes what the $ objects stand for.
func valueOf(content []byte) map[string]any {
	var value any
	decoder := json.NewDecoder(bytes.NewReader(content))
	decoder.UseNumber()
	err := decoder.Decode(&value)
	return expand(must(value, err)).(map[string]any)
}

func expand(value any) any {
	switch value := value.(type) {
	case []any:
		for i, item := range value {
			value[i] = expand(item)
		}
	case map[string]any:
		for key, item := range value {
			if strings.HasPrefix(key, "$") {
				return standIn(key, item)
			}
			value[key] = expand(item)
		}
	}
	return value
}

func standIn(kind string, given any) any {
	switch kind {
	case "$decimal":
		return given
	case "$integer":
		return json.Number(given.(string))
	case "$float":
		return must(strconv.ParseFloat(given.(string), 64))
	case "$time":
		return must(time.Parse(time.RFC3339Nano, given.(string)))
	case "$broken_text":
		return "\xff"
	case "$repeat":
		return strings.Repeat("x", int(must(given.(json.Number).Int64())))
	case "$nest":
		var nested any = json.Number("1")
		for range must(given.(json.Number).Int64()) {
			nested = map[string]any{"a": nested}
		}
		return nested
	}
	panic("an unknown kind of value: " + kind)
}

func (v vector) event() Event {
	fields := valueOf(v.Event)
	text := func(name string) string { found, _ := fields[name].(string); return found }
	event := Event{Customer: text("customer"), Type: text("type"), ID: text("id"), RequestID: text("request_id")}
	event.Data, _ = fields["data"].(map[string]any)
	if text("occurred_at") != "" {
		event.OccurredAt = must(time.Parse(time.RFC3339Nano, text("occurred_at")))
	}
	return event
}

func (v vector) check() CheckRequest {
	fields := valueOf(v.Check)
	request := decode[CheckRequest](must(json.Marshal(fields)))
	if seconds, ok := fields["expires_in_seconds"].(json.Number); ok {
		request.ExpiresIn = must(time.ParseDuration(string(seconds) + "s"))
	}
	return request
}

// client gives one whose server answers, or fails, as the case says.
func (v vector) client(t *testing.T) *Client {
	server := &fakeServer{Server: httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		switch v.Failure {
		case "dropped":
			panic(http.ErrAbortHandler)
		case "silence":
			<-r.Context().Done()
		default:
			w.Header().Set("Location", "/elsewhere")
			answer(w, v.Status, decode[string](v.Body))
		}
	}))}
	t.Cleanup(server.Close)
	if v.Failure == "closed_port" {
		server.Close()
	}
	if v.Failure == "silence" {
		return connect(t, server, Config{CheckTimeout: 20 * time.Millisecond})
	}
	return connect(t, server, Config{CheckTimeout: time.Minute})
}

func (v vector) wantMistake(t *testing.T, err error) {
	t.Helper()
	var refusal *StatusError
	if !errors.As(err, &refusal) || errors.Is(err, ErrUnreachable) || !strings.Contains(err.Error(), v.Why) {
		t.Fatalf("got %v, want a refusal that says %q", err, v.Why)
	}
}

func TestEverySectionOfTheVectorsIsRun(t *testing.T) {
	source := string(must(os.ReadFile("vectors_test.go")))
	for section := range vectors {
		if section != "about" && !strings.Contains(source, strconv.Quote(section)) {
			t.Errorf("no test runs %s", section)
		}
	}
	want(t, decode[time.Time](vectors["now"]), march20)
}

func TestRefusedEvents(t *testing.T) {
	eachVector(t, "refused_events", func(t *testing.T, v vector) {
		client := connect(t, newServer(t), Config{})
		_, err := client.Track(v.event())
		wantError(t, err, ErrInvalid)
		if !strings.Contains(err.Error(), v.Why) || client.Pending() != 0 {
			t.Fatalf("got %v with %d pending, want %q", err, client.Pending(), v.Why)
		}
	})
}

func TestWrittenEvents(t *testing.T) {
	eachVector(t, "written_events", func(t *testing.T, v vector) {
		server := newServer(t)
		client := connect(t, server, Config{Spool: t.TempDir()})
		must(client.Track(v.event()))
		closeFully(t, client)
		events, _ := server.received()
		want(t, valueOf(events[0].json), valueOf(v.Wire))
		for _, text := range v.Contains {
			want(t, bytes.Contains(events[0].json, []byte(text)), true)
		}
	})
}

func TestDerivedIDs(t *testing.T) {
	eachVector(t, "derived_ids", func(t *testing.T, v vector) {
		want(t, must(connect(t, newServer(t), Config{}).Track(v.event())), v.ID)
	})
}

func TestReceipts(t *testing.T) {
	eachVector(t, "receipts", func(t *testing.T, v vector) {
		_, ok := readReceipt(response{status: v.Status, body: []byte(decode[string](v.Body))}, make([]record, 2))
		want(t, ok, v.Receipt)
	})
}

func TestRetryAfter(t *testing.T) {
	eachVector(t, "retry_after", func(t *testing.T, v vector) {
		refusal := response{header: http.Header{"Retry-After": {v.Header}}}.asError()
		want(t, refusal.retryAfter, time.Duration(v.Seconds)*time.Second)
	})
}

func TestCheckRequests(t *testing.T) {
	eachVector(t, "check_requests", func(t *testing.T, v vector) {
		server, asked := newServer(t), make(chan map[string]any, 1)
		server.meddleWith(func(w http.ResponseWriter, path string, body []byte) bool {
			asked <- map[string]any{path: valueOf(body)}
			return answer(w, 503, "")
		})
		must(connect(t, server, Config{}).Check(background, v.check(), Deny))
		want(t, <-asked, map[string]any{"/v1/checks": valueOf(v.Body)})
	})
}

func TestRefusedChecks(t *testing.T) {
	eachVector(t, "refused_checks", func(t *testing.T, v vector) {
		client := connect(t, newServer(t).refuse("/v1/checks"), Config{})
		for _, choice := range choices {
			decision, err := client.Check(background, v.check(), choice)
			wantError(t, err, ErrInvalid)
			want(t, decision, Decision{})
		}
	})
}

func TestCheckAnswers(t *testing.T) {
	outcomes := decode[map[string]map[string]json.RawMessage](vectors["check_outcomes"])
	eachVector(t, "check_answers", func(t *testing.T, v vector) {
		client := v.client(t)
		for name, choice := range choices {
			decision, err := client.Check(background, CheckRequest{Customer: "acme"}, choice)
			want(t, decision.Allowed && err != nil, false)
			switch outcome := outcomes[v.Outcome][name]; string(outcome) {
			case `"answer"`:
				want(t, must(decision, err), decode[Decision](v.Answer))
			case `"unreachable_error"`:
				wantError(t, err, ErrUnreachable)
			case `"refused_error"`:
				v.wantMistake(t, err)
			default:
				wantError(t, err, nil)
				want(t, Decision{Allowed: decision.Allowed, Reason: decision.Reason}, decode[Decision](outcome))
			}
		}
	})
}

func TestReleaseAnswers(t *testing.T) {
	eachVector(t, "release_answers", func(t *testing.T, v vector) {
		released, err := v.client(t).Release(background, "acme", "r")
		want(t, released, v.Released)
		switch v.Outcome {
		case "answer":
			wantError(t, err, nil)
		case "unreachable":
			wantError(t, err, ErrUnreachable)
		default:
			v.wantMistake(t, err)
		}
	})
}

func TestURLs(t *testing.T) {
	eachVector(t, "urls", func(t *testing.T, v vector) {
		base, err := privateURL(v.URL, v.AllowHTTP)
		if v.OK {
			want(t, must(base, err).JoinPath("v1/events").String(), v.Events)
		} else {
			wantError(t, err, ErrInvalid)
		}
	})
}
