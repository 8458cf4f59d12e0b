package meterbook

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"
)

// queue holds one producer's events, from when they happen until the server has them.
// Any goroutine may add to it, and one takes from it.
type queue struct {
	producer  string
	mostBytes int64
	slot      *slot // nil with no disk

	mu           sync.Mutex
	disk         *segments // nil with no disk
	loaded       []record  // the oldest events, or with no disk all of them
	sent, added  int64     // the events that the server has acknowledged, and all there have been
	bytes        int64     // of the events between those
	sealed       bool
	acknowledged chan struct{} // closed and replaced whenever `sent` grows
}

func memoryQueue(mostBytes int64) *queue {
	return &queue{producer: newProducer(), mostBytes: mostBytes, acknowledged: make(chan struct{})}
}

// diskQueue takes the slot over, and gives it up if it fails.
func diskQueue(slot *slot, mostBytes int64) (*queue, error) {
	sent := slot.state.Sent
	disk, last, bytes, err := openSegments(slot.folder, sent)
	if err != nil {
		slot.lock.Close()
		return nil, err
	}
	return &queue{
		producer: slot.state.Producer, mostBytes: mostBytes, slot: slot, disk: disk,
		sent: sent, added: max(sent, last), bytes: bytes, acknowledged: make(chan struct{}),
	}, nil
}

// add gives the new record's number. It calls build under the lock, so that a time which build
// reads is no earlier than any that vouchable has given.
func (q *queue) add(build func(number int64) (record, error)) (int64, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.sealed {
		return 0, ErrClosed
	}
	built, err := build(q.added + 1)
	if err != nil {
		return 0, err
	}
	if q.bytes+int64(len(built.json)) > q.mostBytes {
		return 0, ErrSpoolFull
	}
	if q.disk == nil {
		q.loaded = append(q.loaded, built)
	} else if err := q.disk.append(built); err != nil {
		return 0, spoolError(err)
	}
	q.added, q.bytes = built.number, q.bytes+int64(len(built.json))
	return q.added, nil
}

// oldest gives the next batch: sound records whose numbers are in a row, or one that is damaged.
// It also says whether others are waiting behind it.
func (q *queue) oldest(most, mostBytes int) (batch []record, more bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for size := 0; len(batch) < most; {
		if len(batch) == len(q.loaded) {
			if found, err := q.load(); err != nil {
				return nil, false, spoolError(err)
			} else if !found {
				break
			}
			continue
		}
		next := q.loaded[len(batch)]
		size += len(next.json)
		if n := len(batch); n > 0 && (size > mostBytes || next.damaged || batch[0].damaged || next.number != batch[n-1].number+1) {
			break
		}
		batch = append(batch, next)
	}
	if len(batch) == 0 && q.sent < q.added {
		batch = []record{{number: q.added, damaged: true}} // their file has been cut short
	}
	return batch, len(batch) > 0 && batch[len(batch)-1].number < q.added, nil
}

func (q *queue) load() (found bool, err error) {
	if q.disk == nil {
		return false, nil
	}
	records, found, err := q.disk.readMore(q.added)
	q.loaded = append(q.loaded, slices.DeleteFunc(records, func(r record) bool { return r.number <= q.sent })...)
	return found, err
}

// acknowledge forgets the events up to a number. If it fails, a later client sends some again.
func (q *queue) acknowledge(through int64) error {
	q.mu.Lock()
	for len(q.loaded) > 0 && q.loaded[0].number <= through {
		q.bytes -= int64(len(q.loaded[0].json))
		q.loaded[0] = record{}
		q.loaded = q.loaded[1:]
	}
	if q.sent = through; q.sent == q.added {
		q.bytes = 0 // damage may have put the count out
	}
	var delivered []string
	if q.disk != nil {
		delivered = q.disk.takeDelivered(through)
	}
	close(q.acknowledged)
	q.acknowledged = make(chan struct{})
	q.mu.Unlock()

	if q.slot == nil {
		return nil
	}
	// Files go first, since on a full disk that is what makes room to save.
	var err error
	for _, path := range delivered {
		err = errors.Join(err, os.Remove(path))
	}
	q.slot.state.Sent = through
	return spoolError(errors.Join(err, q.slot.save()))
}

// setAside keeps a line in a file of the spool's own folder, and gives its path.
func (q *queue) setAside(name string, line []byte) (string, error) {
	spool := filepath.Dir(q.slot.folder)
	path := filepath.Join(spool, name)
	return path, spoolError(errors.Join(writeDurably(path, os.O_APPEND, slices.Concat(line, []byte("\n"))), syncPath(spool)))
}

func (q *queue) counts() (sent, added int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.sent, q.added
}

// vouchable gives the time up to which every event has been acknowledged.
func (q *queue) vouchable(now func() time.Time) int64 {
	q.mu.Lock()
	defer q.mu.Unlock()
	earliest := int64(never)
	if q.disk != nil {
		earliest = q.disk.earliestUnread()
	}
	for _, record := range q.loaded {
		earliest = min(earliest, record.micros)
	}
	return min(now().UnixMicro(), earliest-1)
}

// await waits until the server has acknowledged the events up to a number.
func (q *queue) await(ctx context.Context, number int64, stopped <-chan struct{}) error {
	for {
		q.mu.Lock()
		done, acknowledged := q.sent >= number, q.acknowledged
		q.mu.Unlock()
		if done {
			return nil
		}
		select {
		case <-acknowledged:
		case <-ctx.Done():
			return ctx.Err()
		case <-stopped:
			if sent, _ := q.counts(); sent < number {
				return ErrClosed
			}
		}
	}
}

// sync makes what has been added outlive a power cut. Adding does not wait for it.
func (q *queue) sync() (err error) {
	if q.slot == nil {
		return nil
	}
	q.mu.Lock()
	paths := q.disk.takeUnsynced()
	q.mu.Unlock()
	if len(paths) == 0 {
		return nil
	}
	for _, path := range append(paths, q.slot.folder) {
		err = errors.Join(err, syncPath(path))
	}
	return spoolError(err)
}

// seal refuses further events, and says whether it is the first call to do so.
func (q *queue) seal() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	first := !q.sealed
	q.sealed = true
	return first
}

// onlyCopies gives the events that no disk holds.
func (q *queue) onlyCopies() (events []json.RawMessage) {
	if q.slot != nil {
		return nil
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, record := range q.loaded {
		events = append(events, record.json)
	}
	return events
}

// close gives up the slot. Unless its producer has signed off, another client will adopt it.
func (q *queue) close(signedOff bool) error {
	if q.slot == nil {
		return nil
	}
	err := q.sync()
	if q.slot.state.SignedOff = signedOff; signedOff {
		err = errors.Join(err, spoolError(q.slot.save()))
	}
	q.mu.Lock()
	q.disk.close()
	q.mu.Unlock()
	return errors.Join(err, spoolError(q.slot.lock.Close()))
}
