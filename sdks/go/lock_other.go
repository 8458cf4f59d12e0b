//go:build !(darwin || dragonfly || freebsd || linux || netbsd || openbsd)

package meterbook

import (
	"errors"
	"os"
)

func lockFile(string) (*os.File, error) {
	return nil, errors.New("a spool needs Linux, macOS or a BSD; on this system, set NoDisk")
}
