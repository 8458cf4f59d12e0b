package meterbook

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
)

// A spool's folder has a slot for each client that has used it at the same time as another.
const slotPrefix = "go-"

var errSlotInUse = errors.New("another client has the slot")

// slot is one producer's folder. Its lock ends with its owner's process, however that ends.
type slot struct {
	folder string
	lock   *os.File
	state  slotState
}

type slotState struct {
	Producer  string `json:"producer"`
	Sent      int64  `json:"sent"` // it may lag, since a repeat does no harm
	SignedOff bool   `json:"signed_off"`
}

// claimSlot takes the first slot that no living client has, with whatever was left in it.
func claimSlot(spool string) (*slot, error) {
	for n := 1; ; n++ {
		folder := filepath.Join(spool, fmt.Sprint(slotPrefix, n))
		if err := os.MkdirAll(folder, 0o700); err != nil {
			return nil, err
		}
		if claimed, err := openSlot(folder); !errors.Is(err, errSlotInUse) {
			return claimed, err
		}
	}
}

// unfinishedSlots lists those whose producer has not signed off. Some may have a living client.
func unfinishedSlots(spool string) (folders []string, err error) {
	entries, err := os.ReadDir(spool)
	for _, entry := range entries {
		folder := filepath.Join(spool, entry.Name())
		if entry.IsDir() && strings.HasPrefix(entry.Name(), slotPrefix) {
			if state, _ := readState(folder); !state.SignedOff {
				folders = append(folders, folder)
			}
		}
	}
	return folders, err
}

func openSlot(folder string) (*slot, error) {
	lock, err := lockFile(filepath.Join(folder, "lock"))
	if err != nil {
		return nil, err
	}
	state, err := readState(folder)
	opened := &slot{folder, lock, state}
	if err == nil && (state.Producer == "" || state.SignedOff) {
		opened.state = slotState{Producer: cmp.Or(state.Producer, newProducer()), Sent: state.Sent}
		err = errors.Join(opened.save(), syncPath(folder), syncPath(filepath.Dir(folder)))
	}
	if err != nil {
		lock.Close()
		return nil, err
	}
	return opened, nil
}

// readState takes a damaged file as none, so that the events beside it are still delivered.
func readState(folder string) (state slotState, err error) {
	content, err := os.ReadFile(filepath.Join(folder, "state.json"))
	if errors.Is(err, fs.ErrNotExist) || (err == nil && json.Unmarshal(content, &state) != nil) {
		return slotState{}, nil
	}
	return state, err
}

func (s *slot) save() error {
	content, err := json.Marshal(s.state)
	if err != nil {
		return err
	}
	path := filepath.Join(s.folder, "state.json")
	if err := writeDurably(path+".new", os.O_TRUNC, content); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func writeDurably(path string, mode int, content []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|mode, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Sync(), file.Close())
}

// syncPath makes a file, or the names in a folder, outlive a power cut.
func syncPath(path string) error {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // it has been delivered meanwhile
	} else if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

var notInHostNames = regexp.MustCompile(`[^A-Za-z0-9.-]`)

func newProducer() string {
	host, _ := os.Hostname()
	var random [6]byte
	if _, err := rand.Read(random[:]); err != nil {
		panic(err) // as crypto/rand itself does from Go 1.24
	}
	return fmt.Sprintf("%.64s-%x", notInHostNames.ReplaceAllString(host, ""), random)
}

func spoolError(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return fmt.Errorf("%w: %w", ErrSpoolFull, err)
	}
	return fmt.Errorf("%w: %w", ErrSpoolFailed, err)
}
