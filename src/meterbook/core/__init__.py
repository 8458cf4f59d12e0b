"""What every other package uses: money, exact numbers, time, periods, names and errors."""
