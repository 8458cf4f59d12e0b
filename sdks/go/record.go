package meterbook

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"strconv"
)

// record is an event in a queue. A producer numbers its events from 1.
type record struct {
	number  int64
	micros  int64 // when it occurred
	json    []byte
	damaged bool // json is then the line as it was found on disk
}

// line writes the record as "CHECKSUM NUMBER MICROS JSON\n". Its only newline is its last byte,
// so a write that was cut short never looks whole.
func (r record) line() []byte {
	content := fmt.Appendf(nil, "%d %d %s", r.number, r.micros, r.json)
	return fmt.Appendf(nil, "%08x %s\n", crc32.ChecksumIEEE(content), content)
}

// parseLines reads the records that follow number `after`, and says how many bytes they take.
// What follows the last newline is a torn write, for which Track never returned.
func parseLines(content []byte, after int64) (records []record, size int64) {
	for {
		line, rest, whole := bytes.Cut(content, []byte("\n"))
		if !whole {
			return records, size
		}
		content, size = rest, size+int64(len(line))+1
		parsed, ok := parseLine(line)
		if !ok {
			// Its time is unknown, so no heartbeat may vouch for anything while it waits.
			parsed = record{after + 1, earliestTime.UnixMicro(), line, true}
		}
		// Damage may have split one line into several, which must not take a sound one's number.
		for n := len(records); ok && n > 0 && records[n-1].damaged && records[n-1].number >= parsed.number; n-- {
			records = records[:n-1]
		}
		records, after = append(records, parsed), parsed.number
	}
}

func parseLine(line []byte) (record, bool) {
	checksum, content, _ := bytes.Cut(line, []byte(" "))
	fields := bytes.SplitN(content, []byte(" "), 3)
	if len(fields) != 3 || string(checksum) != fmt.Sprintf("%08x", crc32.ChecksumIEEE(content)) {
		return record{}, false
	}
	number, numberErr := strconv.ParseInt(string(fields[0]), 10, 64)
	micros, microsErr := strconv.ParseInt(string(fields[1]), 10, 64)
	return record{number: number, micros: micros, json: fields[2]}, numberErr == nil && microsErr == nil
}
