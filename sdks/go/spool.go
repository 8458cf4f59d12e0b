package meterbook

import (
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"time"
)

// spool is all that a client has to deliver: its own queue, and those that dead clients left.
type spool struct {
	folder string // empty with no disk
	own    *queue

	mu       sync.Mutex
	adopted  []*queue
	adopting sync.Mutex
}

func openSpool(config Config) (*spool, error) {
	if config.NoDisk {
		return &spool{own: memoryQueue(config.MaxSpoolBytes)}, nil
	}
	folder, err := filepath.Abs(config.Spool)
	if err != nil {
		return nil, spoolError(err)
	}
	slot, err := claimSlot(folder)
	if err != nil {
		return nil, spoolError(err)
	}
	own, err := diskQueue(slot, config.MaxSpoolBytes)
	return &spool{folder: folder, own: own}, spoolError(err)
}

// adopt takes over every slot whose client has gone without signing off.
func (s *spool) adopt() error {
	if s.folder == "" {
		return nil
	}
	s.adopting.Lock()
	defer s.adopting.Unlock()
	folders, failures := unfinishedSlots(s.folder)
	for _, folder := range folders {
		var orphan *queue
		slot, err := openSlot(folder)
		if err == nil {
			orphan, err = diskQueue(slot, 0)
		}
		if err == nil {
			s.mu.Lock()
			s.adopted = append(s.adopted, orphan)
			s.mu.Unlock()
		} else if !errors.Is(err, errSlotInUse) {
			failures = errors.Join(failures, err)
		}
	}
	return spoolError(failures)
}

// release closes a queue, and forgets it if it was adopted and is finished.
func (s *spool) release(q *queue, signedOff bool) error {
	s.mu.Lock()
	s.adopted = slices.DeleteFunc(s.adopted, func(other *queue) bool { return other == q && signedOff })
	s.mu.Unlock()
	return q.close(signedOff)
}

// queues lists the client's own last.
func (s *spool) queues() []*queue {
	s.mu.Lock()
	defer s.mu.Unlock()
	return append(slices.Clone(s.adopted), s.own)
}

func (s *spool) pending() (events int64) {
	for _, q := range s.queues() {
		sent, added := q.counts()
		events += added - sent
	}
	return events
}

// vouchable answers for adopted queues too, since the server may never have heard of them.
func (s *spool) vouchable(now func() time.Time) int64 {
	micros := int64(never)
	for _, q := range s.queues() {
		micros = min(micros, q.vouchable(now))
	}
	return micros
}
