module gateway

go 1.22

require meterbook v0.0.0

replace meterbook => ../../../sdks/go
