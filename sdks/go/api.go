package meterbook

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"
)

const (
	largestAnswer     = 32 << 20
	longestRetryAfter = 300 // seconds
)

// api makes requests to the server.
type api struct {
	base *url.URL
	key  string
	http *http.Client
}

func newAPI(config Config) (*api, error) {
	key := strings.TrimSpace(config.Key)
	if key == "" || strings.ContainsFunc(key, func(r rune) bool { return r < ' ' || r > '~' }) {
		return nil, invalid("the key is blank, or holds characters that no key has")
	}
	base, err := privateURL(config.URL, config.AllowHTTP)
	if err != nil {
		return nil, err
	}
	transport := config.Transport
	if transport == nil {
		transport = &http.Transport{
			Proxy:               http.ProxyFromEnvironment,
			MaxIdleConnsPerHost: 100, // a gateway checks from many goroutines at once
			IdleConnTimeout:     time.Minute,
			TLSHandshakeTimeout: 10 * time.Second,
		}
	}
	// A redirect could take the key elsewhere, or turn a POST into a GET.
	stay := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &api{base, key, &http.Client{Transport: transport, CheckRedirect: stay}}, nil
}

// privateURL gives the address, if nobody on the way could read what is sent to it.
func privateURL(address string, allowHTTP bool) (*url.URL, error) {
	parsed, err := url.Parse(address)
	if err != nil || parsed.Hostname() == "" || (parsed.Scheme != "https" && parsed.Scheme != "http") {
		return nil, invalid("the address must be a URL that starts with https://")
	}
	if port, err := strconv.ParseUint(parsed.Port(), 10, 16); parsed.Port() != "" && (err != nil || port == 0) {
		return nil, invalid("the address has the port %s, which cannot exist", parsed.Port())
	}
	ip, _ := netip.ParseAddr(parsed.Hostname())
	loopback := ip.IsLoopback() || strings.EqualFold(parsed.Hostname(), "localhost")
	if parsed.Scheme == "http" && !loopback && !allowHTTP {
		return nil, invalid("plain http is only for this machine; use https for %s", parsed.Hostname())
	}
	return parsed, nil
}

type response struct {
	status int
	header http.Header
	body   []byte // nil if it was cut short
}

// post fails only if no status came. Every request of this package is harmless to repeat.
func (a *api) post(ctx context.Context, path string, body []byte, headers map[string]string) (response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, a.base.JoinPath(path).String(), bytes.NewReader(body))
	if err != nil {
		return response{}, err
	}
	request.Header.Set("Authorization", "Bearer "+a.key)
	request.Header.Set("Content-Type", "application/json")
	// This is not sent. It lets net/http try again when a kept-alive connection has gone stale.
	request.Header["Idempotency-Key"] = nil
	for name, value := range headers {
		request.Header.Set(name, value)
	}
	answer, err := a.http.Do(request)
	if err != nil {
		return response{}, err
	}
	defer answer.Body.Close()
	content, err := io.ReadAll(io.LimitReader(answer.Body, largestAnswer))
	if err != nil {
		content = nil
	}
	return response{answer.StatusCode, answer.Header, content}, nil
}

func (a *api) postJSON(ctx context.Context, path string, value any) (response, error) {
	body, err := json.Marshal(value)
	if err != nil {
		return response{}, err
	}
	return a.post(ctx, path, body, nil)
}

func (r response) asError() *StatusError {
	var problem struct{ Detail string }
	if json.Unmarshal(r.body, &problem) != nil || problem.Detail == "" {
		problem.Detail = strings.ToValidUTF8(string(r.body[:min(len(r.body), 300)]), "")
	}
	seconds, _ := strconv.ParseUint(r.header.Get("Retry-After"), 10, 64)
	return &StatusError{r.status, problem.Detail, time.Duration(min(seconds, longestRetryAfter)) * time.Second}
}
