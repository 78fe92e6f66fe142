// In place of the example's main.go. Each line is a round, with the nanoseconds that a stamp takes in
// a poll of 16, alone, unchecked, in a batch of 16 and in one of 1,000; and those of reading the clock.
package main

/*
#include <stdint.h>
#include <time.h>

// The simulated counter.
static uint64_t counter(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC_RAW, &t);
	unsigned __int128 raw_ns = t.tv_sec * 1000000000ULL + t.tv_nsec;
	return (uint64_t)(raw_ns * 156250 * 1000025000 / 1000000000000000) % (1ULL << 48);
}
*/
import "C"

import (
	"fmt"
	"time"
)

const rounds, calls = 301, 2000

var sum int64

func each(work func()) float64 {
	start := time.Now()
	work()
	return float64(time.Since(start).Nanoseconds()) / calls
}

// inPolls gives the cost of converting polls of the counter's newest values, less that of taking them.
func inPolls(size int, convert func([]uint64)) float64 {
	stamps := make([]uint64, size)
	poll := func(use func([]uint64)) float64 {
		return each(func() {
			for done := 0; done < calls; done += size {
				newest := uint64(C.counter())
				for i := range stamps {
					stamps[i] = newest - uint64(size-1-i)
				}
				use(stamps)
			}
		})
	}
	return poll(convert) - poll(func([]uint64) {})
}

func singly(convert func(uint64) (Time, error)) func([]uint64) {
	return func(stamps []uint64) {
		for _, stamp := range stamps {
			t, err := convert(stamp)
			if err != nil {
				panic(err)
			}
			sum += t.TimeNs
		}
	}
}

func main() {
	clock, err := Open("sim")
	if err != nil {
		panic(err)
	}
	timeNs, boundNs, status := make([]int64, calls), make([]int64, calls), make([]Status, calls)
	batched := func(stamps []uint64) {
		n := len(stamps)
		if clock.ConvertMany(stamps, timeNs[:n], boundNs[:n], status[:n]) != 0 {
			panic("a stamp got no time")
		}
	}
	checked, unchecked := singly(clock.Convert), singly(clock.ConvertUnchecked)
	for round := 0; round < rounds; round++ {
		now := each(func() {
			for i := 0; i < calls; i++ {
				sum += time.Now().UnixNano()
			}
		})
		fmt.Println(inPolls(16, checked), inPolls(1, checked), inPolls(16, unchecked),
			inPolls(16, batched), inPolls(1000, batched), now)
	}
}
