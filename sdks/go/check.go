package meterbook

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"time"
)

// WhenUnreachable is what Check does if the server gives no usable answer in time.
// Its zero value is refused, since no choice is right for every product.
type WhenUnreachable int

const (
	// Allow keeps the product up, and may let a customer go past a limit.
	Allow WhenUnreachable = iota + 1
	// Deny keeps every limit, and turns customers away during an outage.
	Deny
	// ReturnError gives an error that wraps ErrUnreachable.
	ReturnError
)

// Reason says why a check was denied. A later server may give others.
type Reason string

const (
	ReasonSpendLimit     Reason = "spend_limit"
	ReasonBalance        Reason = "balance"
	ReasonQuota          Reason = "quota"
	ReasonFeature        Reason = "feature"
	ReasonUnpriced       Reason = "unpriced"
	ReasonNoSubscription Reason = "no_subscription"
	// ReasonUnreachable marks a decision, either way, that the client made without the server.
	ReasonUnreachable Reason = "unreachable"
)

// CheckRequest asks whether a customer may go on. It needs a Customer.
type CheckRequest struct {
	Customer   string            `json:"customer"`
	Feature    string            `json:"feature,omitempty"`
	Meter      string            `json:"meter,omitempty"`
	Dimensions map[string]string `json:"dimensions,omitempty"`
	// Reserve is money to hold, such as "1.00". It needs a RequestID.
	Reserve string `json:"reserve,omitempty"`
	// ReserveQuantity is a quantity of Meter to hold, such as "500". It needs a RequestID.
	ReserveQuantity string `json:"reserve_quantity,omitempty"`
	// RequestID names the reservation, which ends when an event with the same id is stored.
	RequestID string `json:"request_id,omitempty"`
	// ExpiresIn is how long the reservation may last, rounded up to a second. Zero leaves it to
	// the server.
	ExpiresIn time.Duration `json:"-"`
}

// Decision is the answer to a check. Amounts are decimal strings. What does not apply is zero.
type Decision struct {
	Allowed           bool      `json:"allowed"`
	Reason            Reason    `json:"reason"`
	Detail            string    `json:"detail"`
	Remaining         string    `json:"remaining"`
	Currency          string    `json:"currency"`
	RemainingQuantity string    `json:"remaining_quantity"`
	ReservedUntil     time.Time `json:"reserved_until"`
	AsOf              time.Time `json:"as_of"`
}

// Check asks whether a customer may go on, and may reserve for the request. Asking again with
// the same RequestID does no harm.
//
// A mistake, such as a bad key, is an error whatever the choice, and so is a cancelled ctx.
// A ctx whose deadline passes counts as an unreachable server.
func (c *Client) Check(ctx context.Context, request CheckRequest, choice WhenUnreachable) (Decision, error) {
	if choice < Allow || choice > ReturnError {
		return Decision{}, invalid("choose Allow, Deny or ReturnError for when the server cannot be reached")
	}
	if err := request.validate(); err != nil {
		return Decision{}, err
	}
	body := struct {
		CheckRequest
		ExpiresIn string `json:"expires_in,omitempty"`
	}{CheckRequest: request}
	if request.ExpiresIn > 0 {
		body.ExpiresIn = fmt.Sprintf("%ds", (request.ExpiresIn-1)/time.Second+1)
	}
	var answer struct {
		Decision
		Allowed *bool `json:"allowed"`
	}
	err := c.ask(ctx, "v1/checks", body, &answer, func() bool { return answer.Allowed != nil && !answer.AsOf.IsZero() })
	if errors.Is(err, ErrUnreachable) && choice != ReturnError {
		return Decision{Allowed: choice == Allow, Reason: ReasonUnreachable, Detail: err.Error(), AsOf: c.config.Clock()}, nil
	} else if err != nil {
		return Decision{}, err
	}
	answer.Decision.Allowed = *answer.Allowed
	return answer.Decision, nil
}

// Release ends the reservation of a request that will have no event, and says whether it had one.
// If the server cannot be reached, the error wraps ErrUnreachable, and the reservation times out.
func (c *Client) Release(ctx context.Context, customer, requestID string) (bool, error) {
	if isBlank(customer) || isBlank(requestID) || !areUnicode(customer, requestID) {
		return false, invalid("a release needs a customer and a request id, in UTF-8")
	}
	var answer struct{ Released *bool }
	body := map[string]string{"customer": customer, "request_id": requestID}
	if err := c.ask(ctx, "v1/checks/release", body, &answer, func() bool { return answer.Released != nil }); err != nil {
		return false, err
	}
	return *answer.Released, nil
}

// ask fills in the answer, or tells the caller's mistake from a server that is unavailable.
func (c *Client) ask(ctx context.Context, path string, body, answer any, isComplete func() bool) error {
	select {
	case <-c.sender.stopping:
		return ErrClosed
	default:
	}
	ctx, cancel := context.WithTimeout(ctx, c.config.CheckTimeout)
	defer cancel()
	reply, err := c.api.postJSON(ctx, path, body)
	switch {
	case reply.status == http.StatusOK && json.Unmarshal(reply.body, answer) == nil && isComplete():
		return nil
	case reply.status >= 300 && reply.status < 500 && reply.status != http.StatusTooManyRequests:
		return reply.asError()
	case errors.Is(ctx.Err(), context.Canceled):
		return ctx.Err()
	case err == nil:
		err = reply.asError()
	}
	return fmt.Errorf("%w: %w", ErrUnreachable, err)
}

var decimalText = regexp.MustCompile(`^[0-9]+(\.[0-9]+)?$`)

func (r CheckRequest) validate() error {
	for _, amount := range []string{r.Reserve, r.ReserveQuantity} {
		if amount != "" && !decimalText.MatchString(amount) {
			return invalid(`%q cannot be reserved; write a decimal such as "1.00"`, amount)
		}
	}
	switch {
	case isBlank(r.Customer):
		return invalid("a check needs a customer")
	case (r.Reserve != "" || r.ReserveQuantity != "") && isBlank(r.RequestID):
		return invalid("a reservation needs a RequestID")
	case r.ReserveQuantity != "" && isBlank(r.Meter):
		return invalid("ReserveQuantity needs a Meter")
	case r.ExpiresIn < 0:
		return invalid("ExpiresIn cannot be negative")
	case !areUnicode(r.Customer, r.RequestID):
		return invalid("the customer or the request id is not UTF-8")
	}
	return nil
}
