package meterbook

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
)

const batchBytes = 900_000 // under the 1 MiB that proxies allow by default

// deliver sends a queue's next batch, and says whether to go straight on to another.
func (s *sender) deliver(ctx context.Context, q *queue) (more bool, err error) {
	batch, more, err := q.oldest(s.batchSize, batchBytes)
	if len(batch) == 0 {
		return false, err
	}
	if batch[0].damaged {
		return more, s.setAside(q, batch[0], "damaged.txt", "damaged on disk")
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	answer, err := s.api.post(ctx, "v1/events", s.compress(batch), map[string]string{
		"Content-Encoding":   "gzip",
		"Meterbook-Producer": q.producer,
		"Meterbook-First":    strconv.FormatInt(batch[0].number, 10),
	})
	switch {
	case err != nil:
		return false, err
	case answer.status == http.StatusRequestEntityTooLarge && len(batch) > 1:
		s.batchSize = len(batch) / 2
		return true, nil
	case answer.status == http.StatusRequestEntityTooLarge:
		s.batchSize = s.config.BatchSize
		return more, s.setAside(q, batch[0], "too-large.jsonl", "too large for a proxy on the way")
	}
	problems, ok := readReceipt(answer, batch)
	if !ok {
		return false, answer.asError()
	}
	for _, problem := range problems {
		s.report(problem)
	}
	s.warn("some events may be sent again", q.acknowledge(batch[len(batch)-1].number))
	return more, nil
}

func (s *sender) compress(batch []record) []byte {
	var body bytes.Buffer // writing to it cannot fail
	if s.zipper == nil {
		s.zipper, _ = gzip.NewWriterLevel(nil, gzip.BestSpeed)
	}
	s.zipper.Reset(&body)
	before := []byte("[")
	for _, record := range batch {
		s.zipper.Write(before)
		s.zipper.Write(record.json)
		before[0] = ','
	}
	s.zipper.Write([]byte("]"))
	s.zipper.Close()
	return body.Bytes()
}

// readReceipt accepts only an answer that accounts for every event: a proxy's own 200 does not.
func readReceipt(answer response, batch []record) (problems []Problem, ok bool) {
	var receipt struct {
		Accepted, Duplicate, Conflict, Rejected *int
		Problems                                []struct {
			Index           int
			Outcome, Reason string
		}
	}
	if answer.status != http.StatusOK && answer.status != http.StatusUnprocessableEntity {
		return nil, false
	}
	if json.Unmarshal(answer.body, &receipt) != nil {
		return nil, false
	}
	total := 0
	for _, count := range []*int{receipt.Accepted, receipt.Duplicate, receipt.Conflict, receipt.Rejected} {
		if count == nil {
			return nil, false
		}
		total += *count
	}
	for _, problem := range receipt.Problems {
		if problem.Index < 0 || problem.Index >= len(batch) {
			return nil, false
		}
		problems = append(problems, Problem{problem.Outcome, problem.Reason, bytes.Clone(batch[problem.Index].json)})
	}
	return problems, total == len(batch)
}

// setAside keeps a record that can never be sent from holding up those behind it. The server
// then finds its number missing, and holds the close until a person has looked.
func (s *sender) setAside(q *queue, r record, file, why string) error {
	problem := Problem{Outcome: "rejected", Reason: why + "; no copy is kept"}
	if q.slot != nil && r.json != nil {
		path, err := q.setAside(file, r.json)
		if err != nil {
			return err
		}
		problem.Reason = fmt.Sprintf("%s; it is kept in %s", why, path)
	}
	if !r.damaged {
		problem.Event = bytes.Clone(r.json)
	}
	s.report(problem)
	s.warn("some events may be sent again", q.acknowledge(r.number))
	return nil
}

func (s *sender) report(problem Problem) {
	var event struct{ ID string }
	_ = json.Unmarshal(problem.Event, &event) // a damaged one has no id to give
	s.config.Logger.Error("an event will not be billed", "id", event.ID, "outcome", problem.Outcome, "reason", problem.Reason)
	if s.config.OnProblem == nil {
		return
	}
	// The event is still in the spool, so a panic would come again at every restart.
	defer func() {
		if failure := recover(); failure != nil {
			s.config.Logger.Error("OnProblem panicked", "panic", failure)
		}
	}()
	s.config.OnProblem(problem)
}
