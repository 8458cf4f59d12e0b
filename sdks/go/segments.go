package meterbook

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const (
	segmentBytes = 1 << 20
	never        = math.MaxInt64
)

// segment is a file of records, named for the number of its first.
type segment struct {
	first    int64
	size     int64 // of its whole records
	read     int64 // the bytes that have been read back
	lastRead int64 // the number of the last record in those
	earliest int64 // the earliest time in the rest
	unsynced bool
}

// segments is a producer's events on disk. Its queue's lock guards it.
type segments struct {
	folder string
	list   []*segment // the last is never removed, since it says how far the numbers have come
	active *os.File   // the last, once it has been written to
}

// openSegments also gives the number of the last record, and the bytes of those after `sent`.
func openSegments(folder string, sent int64) (s *segments, last, pending int64, err error) {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return nil, 0, 0, err
	}
	s = &segments{folder: folder}
	for _, entry := range entries {
		digits, isSegment := strings.CutSuffix(entry.Name(), ".events")
		first, err := strconv.ParseInt(digits, 10, 64)
		if !isSegment || err != nil {
			continue
		}
		content, err := os.ReadFile(s.path(first))
		if err != nil {
			return nil, 0, 0, err
		}
		records, size := parseLines(content, first-1)
		found := &segment{first: first, size: size, lastRead: first - 1, earliest: never, unsynced: true}
		s.list, last = append(s.list, found), first-1
		for _, record := range records {
			if last = record.number; last > sent {
				found.earliest, pending = min(found.earliest, record.micros), pending+int64(len(record.json))
			}
		}
	}
	return s, last, pending, nil
}

func (s *segments) path(first int64) string {
	return filepath.Join(s.folder, fmt.Sprintf("%019d.events", first))
}

// append returns once the record would outlive the process.
func (s *segments) append(r record) error {
	if len(s.list) == 0 || s.list[len(s.list)-1].size >= segmentBytes {
		file, err := os.OpenFile(s.path(r.number), os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return err
		}
		s.close()
		s.active = file
		s.list = append(s.list, &segment{first: r.number, lastRead: r.number - 1, earliest: never})
	}
	last, line := s.list[len(s.list)-1], r.line()
	if s.active == nil {
		file, err := os.OpenFile(s.path(last.first), os.O_RDWR, 0)
		if err != nil {
			return err
		}
		s.active = file
	}
	// At the end of the last whole record, and so over whatever a torn write has left there.
	if _, err := s.active.WriteAt(line, last.size); err != nil {
		return err
	}
	last.size += int64(len(line))
	last.earliest, last.unsynced = min(last.earliest, r.micros), true
	return nil
}

// readMore gives the unread records of the oldest segment that has any. `added` is the last number.
func (s *segments) readMore(added int64) (records []record, found bool, err error) {
	at := slices.IndexFunc(s.list, func(segment *segment) bool { return segment.read < segment.size })
	if at < 0 {
		return nil, false, nil
	}
	segment, last, file := s.list[at], added, s.active
	if at+1 < len(s.list) {
		last, file = s.list[at+1].first-1, nil
	}
	if file == nil {
		if file, err = os.Open(s.path(segment.first)); err == nil {
			defer file.Close()
		}
	}
	content, size := make([]byte, segment.size-segment.read), 0
	if err == nil {
		size, err = file.ReadAt(content, segment.read)
	}
	// What is gone must not hold up the rest. The server sees the gap in the numbers.
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, fs.ErrNotExist) {
		return nil, false, err
	}
	records, _ = parseLines(content[:size], segment.lastRead)
	segment.read, segment.lastRead, segment.earliest = segment.size, last, never
	return slices.DeleteFunc(records, func(r record) bool { return r.damaged && r.number > last }), true, nil
}

func (s *segments) earliestUnread() int64 {
	earliest := int64(never)
	for _, segment := range s.list {
		earliest = min(earliest, segment.earliest)
	}
	return earliest
}

// takeDelivered forgets the segments that end at or before `sent`, and gives their paths.
func (s *segments) takeDelivered(sent int64) (paths []string) {
	for len(s.list) > 1 && s.list[1].first-1 <= sent {
		paths, s.list = append(paths, s.path(s.list[0].first)), s.list[1:]
	}
	return paths
}

// takeUnsynced gives the paths of the segments that have been written to since the last call.
func (s *segments) takeUnsynced() (paths []string) {
	for _, segment := range s.list {
		if segment.unsynced {
			paths, segment.unsynced = append(paths, s.path(segment.first)), false
		}
	}
	return paths
}

func (s *segments) close() {
	if s.active != nil {
		s.active.Close()
		s.active = nil
	}
}
