// A gateway that checks before each request, and reports the usage after it.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"meterbook"
)

func complete(billing *meterbook.Client, r *http.Request) (status int, text string, err error) {
	customer := r.FormValue("customer")
	tokens, err := strconv.ParseUint(r.FormValue("tokens"), 10, 64)
	if err != nil || customer == "" {
		return http.StatusBadRequest, "POST /complete?customer=C&tokens=N", nil
	}
	// Never take the id from the caller, who could use one reservation again and again.
	requestID := fmt.Sprintf("%016x%016x", rand.Uint64(), rand.Uint64())
	request := meterbook.CheckRequest{Customer: customer, Reserve: "1.00", RequestID: requestID}
	check, err := billing.Check(r.Context(), request, meterbook.Deny)
	switch {
	case err != nil:
		return 0, "", err
	case check.Reason == meterbook.ReasonUnreachable:
		return http.StatusServiceUnavailable, string(check.Reason), nil
	case !check.Allowed:
		return http.StatusPaymentRequired, string(check.Reason), nil
	}
	// The real work goes here. If it fails, call billing.Release(ctx, customer, requestID).
	_, err = billing.Track(meterbook.Event{
		Customer: customer, Type: "llm.call", RequestID: requestID, Data: map[string]any{"tokens": tokens},
	})
	return http.StatusOK, "done", err
}

func main() {
	stopped, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	listener, err := net.Listen("tcp", "127.0.0.1:"+cmp.Or(os.Getenv("PORT"), "0"))
	if err != nil {
		log.Fatal(err)
	}
	billing, err := meterbook.New(meterbook.Config{
		URL: os.Getenv("METERBOOK_URL"), Key: os.Getenv("METERBOOK_KEY"), Spool: os.Getenv("SPOOL"),
	})
	if err != nil {
		log.Fatal(err)
	}
	http.HandleFunc("POST /complete", func(w http.ResponseWriter, r *http.Request) {
		status, text, err := complete(billing, r)
		if err != nil {
			log.Print(err)
			status, text = http.StatusInternalServerError, "billing failed"
		}
		w.WriteHeader(status)
		fmt.Fprint(w, text)
	})
	server := &http.Server{ReadTimeout: 10 * time.Second}
	go server.Serve(listener)
	fmt.Println("listening on", listener.Addr().(*net.TCPAddr).Port)

	<-stopped.Done()
	// Requests finish, and track their usage, before the client closes.
	if err := errors.Join(server.Shutdown(context.Background()), billing.Close(context.Background())); err != nil {
		log.Fatal(err)
	}
}
