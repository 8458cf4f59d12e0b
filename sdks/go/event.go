package meterbook

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

const largestEvent = 1 << 20

var earliestTime = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

// Event is one use of the product. It needs a Customer and a Type.
type Event struct {
	Customer string
	Type     string
	// Data holds what meters read. Integers and json.Number are written exactly, and a float as
	// its shortest decimal. Give money and other exact fractions as strings.
	Data map[string]any
	// ID is for usage that your own code could report twice. Without it, one is derived.
	ID string
	// RequestID ends the reservation that a Check made under the same id.
	RequestID string
	// OccurredAt defaults to now. It is cut to the microsecond.
	OccurredAt time.Time
}

func (e Event) validate() error {
	switch {
	case isBlank(e.Customer) || isBlank(e.Type):
		return invalid("an event needs a customer and a type")
	case e.ID != "" && isBlank(e.ID):
		return invalid("the id is blank; leave it out to have one derived")
	case !e.OccurredAt.IsZero() && (e.OccurredAt.Before(earliestTime) || e.OccurredAt.Year() > 9999):
		return invalid("OccurredAt must be from the year 2000 to 9999")
	case !areUnicode(e.Customer, e.Type, e.ID, e.RequestID):
		return invalid("the event cannot be written as JSON: a name or an id is not UTF-8")
	}
	return nil
}

// encode gives the id and the JSON of an event that has its time, and is a producer's nth.
func (e Event) encode(data json.RawMessage, producer string, n int64) (string, []byte, error) {
	id, micros := e.ID, e.OccurredAt.UnixMicro()
	if id == "" && e.RequestID != "" {
		id = derivedID(micros, e.Customer, e.Type, e.RequestID)
	} else if id == "" {
		// With no request to tell them by, equal events at one instant are still two.
		id = derivedID(micros, e.Customer, e.Type, producer, strconv.FormatInt(n, 10), string(data))
	}
	encoded, err := marshal(struct {
		ID         string          `json:"id"`
		Customer   string          `json:"customer"`
		Type       string          `json:"type"`
		OccurredAt string          `json:"occurred_at"`
		RequestID  string          `json:"request_id,omitempty"`
		Data       json.RawMessage `json:"data"`
	}{id, e.Customer, e.Type, rfc3339(micros), e.RequestID, data})
	if len(encoded) > largestEvent {
		return "", nil, invalid("the event is larger than 1 MiB")
	}
	return id, encoded, err
}

// derivedID is a UUIDv7, so that ids are in the order of time, with a hash for its random bits.
func derivedID(micros int64, parts ...string) string {
	hash := sha256.New()
	for _, part := range append([]string{strconv.FormatInt(micros, 10)}, parts...) {
		fmt.Fprintf(hash, "%d:%s", len(part), part)
	}
	milliseconds := binary.BigEndian.AppendUint64(nil, uint64(micros/1_000))
	id := hash.Sum(milliseconds[2:])[:16]
	id[6] = id[6]&0x0f | 0x70
	id[8] = id[8]&0x3f | 0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
}

func rfc3339(micros int64) string {
	if micros%1_000_000 == 0 {
		return time.UnixMicro(micros).UTC().Format(time.RFC3339)
	}
	return time.UnixMicro(micros).UTC().Format("2006-01-02T15:04:05.000000Z")
}

// marshal writes JSON on one line, without the escapes that only HTML needs.
func marshal(value any) ([]byte, error) {
	var buffer bytes.Buffer
	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return nil, invalid("the event cannot be written as JSON: %v", err)
	}
	return bytes.TrimSuffix(buffer.Bytes(), []byte("\n")), nil
}

func isBlank(text string) bool { return strings.TrimSpace(text) == "" }

// areUnicode matters for names and ids: encoding/json would make two broken ones the same.
func areUnicode(texts ...string) bool { return utf8.ValidString(strings.Join(texts, " ")) }
