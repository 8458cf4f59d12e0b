package meterbook

import (
	"bytes"
	"encoding/json"
	"reflect"
	"strings"
)

const (
	deepestNesting = 32
	// The server cannot parse numbers far beyond these, and would refuse the whole batch for ever.
	longestNumber, longestExponent = 1_000, 5
)

// encodeData writes an event's data as JSON in which no number is changed.
func encodeData(data map[string]any) (json.RawMessage, error) {
	if len(data) == 0 {
		return json.RawMessage("{}"), nil
	}
	written, err := marshal(data)
	if err != nil {
		return nil, err
	}
	if hasBlankNumber(reflect.ValueOf(data), 0) {
		return nil, invalid("the event cannot be written as JSON: a json.Number is empty")
	}
	// A value may write its own JSON. Reading it back shows what the server will see, and mends
	// broken text, which would otherwise spoil the batch.
	var plain any
	decoder := json.NewDecoder(bytes.NewReader(written))
	decoder.UseNumber()
	if err := decoder.Decode(&plain); err != nil {
		return nil, invalid("the event cannot be written as JSON: %v", err)
	}
	if err := checkPlain(plain, 1); err != nil {
		return nil, err
	}
	return marshal(plain)
}

func checkPlain(value any, depth int) error {
	var items []any
	switch value := value.(type) {
	case json.Number:
		_, exponent, _ := strings.Cut(strings.ToLower(string(value)), "e")
		if len(value) > longestNumber || len(exponent) > longestExponent {
			return invalid("the event's data has a number that is out of all range: %.40s", value)
		}
		return nil
	case []any:
		items = value
	case map[string]any:
		for _, item := range value {
			items = append(items, item)
		}
	default:
		return nil
	}
	if depth > deepestNesting {
		return invalid("the event's data nests more than %d deep", deepestNesting)
	}
	for _, item := range items {
		if err := checkPlain(item, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// hasBlankNumber finds an empty json.Number, which encoding/json would write as 0.
func hasBlankNumber(value reflect.Value, depth int) bool {
	if !value.IsValid() || depth > deepestNesting*3 || value.Type().Implements(marshalerType) {
		return false
	}
	found := false
	switch value.Kind() {
	case reflect.String:
		found = value.Type() == numberType && value.Len() == 0
	case reflect.Interface, reflect.Pointer:
		found = hasBlankNumber(value.Elem(), depth+1)
	case reflect.Slice, reflect.Array:
		for i := 0; i < value.Len() && !found; i++ {
			found = hasBlankNumber(value.Index(i), depth+1)
		}
	case reflect.Map:
		for items := value.MapRange(); !found && items.Next(); {
			found = hasBlankNumber(items.Value(), depth+1)
		}
	case reflect.Struct:
		for i := 0; i < value.NumField() && !found; i++ {
			field, tag := value.Type().Field(i), value.Type().Field(i).Tag.Get("json")
			omitted := tag == "-" || (strings.Contains(tag, ",omit") && value.Field(i).IsZero())
			found = (field.IsExported() || field.Anonymous) && !omitted && hasBlankNumber(value.Field(i), depth+1)
		}
	}
	return found
}

var (
	numberType    = reflect.TypeFor[json.Number]()
	marshalerType = reflect.TypeFor[json.Marshaler]()
)
