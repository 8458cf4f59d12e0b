package meterbook

import (
	"encoding/json"
	"math/big"
	"strings"
	"testing"
)

func TestNumbersOfGosOwnTypes(t *testing.T) {
	huge, _ := new(big.Int).SetString("123456789012345678901234567890", 10)
	data := map[string]any{
		"a": int64(-1 << 63), "b": uint64(1<<64 - 1), "c": huge, "d": float32(0.1),
		"e": json.Number("0.10000000000000000001"), "f": json.RawMessage("[1,\n\"\\ud800\xff\"]"),
		"g": struct {
			N json.Number `json:",omitempty"`
		}{},
	}
	want(t, string(must(encodeData(data))), `{"a":-9223372036854775808,"b":18446744073709551615,`+
		`"c":123456789012345678901234567890,"d":0.1,"e":0.10000000000000000001,"f":[1,"��"],"g":{}}`)

	cycle := map[string]any{}
	cycle["a"] = cycle
	for _, refused := range []any{
		json.Number(""), []json.Number{""}, &struct{ N json.Number }{}, json.Number("NaN"),
		json.Number("1e9999999999999999999999"), json.Number(strings.Repeat("9", 5_000)), cycle, func() {},
	} {
		_, err := encodeData(map[string]any{"units": refused})
		wantError(t, err, ErrInvalid)
	}
}
