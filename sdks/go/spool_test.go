package meterbook

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// leftBehind gives a spool that holds these events, and the files that they are in.
func leftBehind(t *testing.T, ids ...string) (spool string, files []string) {
	spool = t.TempDir()
	client := connect(t, downServer(t), Config{Spool: spool})
	track(client, ids...)
	closeAtOnce(client)
	return spool, segmentFiles(spool)
}

func segmentFiles(spool string) []string {
	return must(filepath.Glob(filepath.Join(spool, "*", "*.events")))
}

// resume tracks "new" on a spool, and delivers everything.
func resume(t *testing.T, spool string) *fakeServer {
	server := newServer(t)
	client := connect(t, server, Config{Spool: spool})
	track(client, "new")
	closeFully(t, client)
	return server
}

func TestARecordTornAtAnyByteIsDroppedAndTheRestAreKept(t *testing.T) {
	_, files := leftBehind(t, "a", strings.Repeat("b", 20))
	content := must(os.ReadFile(files[0]))
	for size := bytes.IndexByte(content, '\n') + 1; size < len(content); size++ {
		folder := t.TempDir()
		wantError(t, os.WriteFile(filepath.Join(folder, filepath.Base(files[0])), content[:size], 0o600), nil)
		disk, last, _, err := openSegments(folder, 0)
		want(t, must(last, err), 1)
		wantError(t, disk.append(record{number: 2, json: []byte("{}")}), nil)
		disk.close()
		disk, last, _, _ = openSegments(folder, 0)
		records, _, err := disk.readMore(last)
		want(t, must(records, err)[1:], []record{{number: 2, json: []byte("{}")}})
	}
}

func TestDamageCostsOneEventAndShowsAsAGapInTheNumbers(t *testing.T) {
	for _, damage := range []string{`"B"`, "\"\n\""} {
		spool, files := leftBehind(t, "a", "b", "c")
		damaged := bytes.Replace(must(os.ReadFile(files[0])), []byte(`"b"`), []byte(damage), 1)
		wantError(t, os.WriteFile(files[0], damaged, 0o600), nil)
		want(t, resume(t, spool).numbered(), []string{"1:a", "3:c", "4:new"})
		want(t, bytes.Contains(must(os.ReadFile(filepath.Join(spool, "damaged.txt"))), []byte(`{"id":`)), true)
	}
}

func TestADamagedStateFileLosesNoEvent(t *testing.T) {
	spool, _ := leftBehind(t, "a")
	wantError(t, os.WriteFile(filepath.Join(spool, "go-1", "state.json"), []byte("\x00"), 0o600), nil)
	want(t, resume(t, spool).numbered(), []string{"1:a", "2:new"})
}

func TestDeliveredFilesAreRemovedAndTheNumbersGoOn(t *testing.T) {
	long := strings.Repeat("x", 600_000)
	spool, files := leftBehind(t, long, long, long, long, long)
	want(t, len(files), 3)
	first := resume(t, spool)
	want(t, []int{len(first.numbered()), len(segmentFiles(spool))}, []int{6, 1})
	second := resume(t, spool)
	want(t, second.numbered(), []string{"7:new"})
	want(t, second.lastBeat().Producer, first.lastBeat().Producer)
}

func TestAFileThatVanishesHoldsUpNoOther(t *testing.T) {
	server, spool, long := downServer(t), t.TempDir(), strings.Repeat("x", 600_000)
	client := connect(t, server, Config{Spool: spool})
	track(client, long, long, long, long, "last")
	wantError(t, os.Remove(segmentFiles(spool)[1]), nil)
	server.refuse()
	closeFully(t, client)
	want(t, server.numbered()[2:], []string{"5:last"})
}

func TestASpoolThatCannotBeMadeIsAnError(t *testing.T) {
	_, files := leftBehind(t, "a")
	_, err := New(Config{URL: newServer(t).URL, Key: "key", Spool: files[0]})
	wantError(t, err, ErrSpoolFailed)
}

func TestANewClientVouchesForNothingThatADeadOneLeftUndelivered(t *testing.T) {
	down, spool := downServer(t), t.TempDir()
	idle, busy := connect(t, down, Config{Spool: spool}), connect(t, down, Config{Spool: spool})
	must(busy.Track(Event{Customer: "acme", Type: "use", ID: "old", OccurredAt: march20.AddDate(0, 0, -10)}))
	closeAtOnce(idle)
	closeAtOnce(busy)

	server := newServer(t)
	closeFully(t, connect(t, server, Config{Spool: spool}))
	events, beats := server.received()
	want(t, []any{len(events), events[0].producer}, []any{1, busy.Producer()})
	want(t, beats, []heartbeat{
		{"2026-03-09T23:59:59.999999Z", idle.Producer(), 0, false},
		{"2026-03-20T00:00:00Z", busy.Producer(), 1, true},
		{"2026-03-20T00:00:00Z", idle.Producer(), 0, true},
	})
	want(t, must(unfinishedSlots(spool)), nil)
}

func TestARunningClientAdoptsWhatAnotherLeaves(t *testing.T) {
	server, spool := newServer(t), t.TempDir()
	survivor := connect(t, server, Config{Spool: spool, HeartbeatInterval: time.Millisecond})
	cutOff := connect(t, downServer(t), Config{Spool: spool})
	want(t, survivor.Producer() == cutOff.Producer(), false)
	track(cutOff, "a", "b")
	closeAtOnce(cutOff)
	eventually(t, func() bool { return len(must(unfinishedSlots(spool))) == 1 })
	want(t, server.numbered(), []string{"1:a", "2:b"})
}

func TestClosingForARestartDoesNotSignOff(t *testing.T) {
	server := newServer(t)
	client := connect(t, server, Config{Spool: t.TempDir()})
	track(client, "a")
	wantError(t, client.CloseForRestart(background), nil)
	want(t, server.lastBeat(), heartbeat{"2026-03-20T00:00:00Z", client.Producer(), 1, false})
}
