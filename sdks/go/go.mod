module meterbook

go 1.22
