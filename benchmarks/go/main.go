// In place of the example's main.go. For each fresh stamp on standard input, it prints the
// nanoseconds of a call, of a stamp in a batch, and of reading the clock.
package main

import (
	"fmt"
	"time"
)

const calls, batch = 20000, 1000

var sum int64

func each(work func()) float64 {
	start := time.Now()
	work()
	return float64(time.Since(start).Nanoseconds()) / calls
}

func main() {
	clock, err := Open("sim")
	if err != nil {
		panic(err)
	}
	stamps, status := make([]uint64, batch), make([]Status, batch)
	timeNs, boundNs := make([]int64, batch), make([]int64, batch)
	var first uint64
	for {
		if _, err := fmt.Scan(&first); err != nil {
			return
		}
		for i := range stamps {
			stamps[i] = first + uint64(i)
		}
		singly := each(func() {
			for i := uint64(0); i < calls; i++ {
				t, err := clock.Convert(first + i)
				if err != nil {
					panic(err)
				}
				sum += t.TimeNs
			}
		})
		batched := each(func() {
			for i := 0; i < calls/batch; i++ {
				if clock.ConvertMany(stamps, timeNs, boundNs, status) != 0 {
					panic("a stamp got no time")
				}
			}
		})
		now := each(func() {
			for i := 0; i < calls; i++ {
				sum += time.Now().UnixNano()
			}
		})
		fmt.Println(singly, batched, now)
	}
}
