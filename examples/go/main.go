// convert CLOCK STAMP...: prints each stamp's time. One stamp takes one call, and several a batch.
package main

import (
	"fmt"
	"log"
	"os"
	"strconv"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) < 3 {
		log.Fatal("usage: convert CLOCK STAMP...")
	}
	var stamps []uint64
	for _, text := range os.Args[2:] {
		stamp, err := strconv.ParseUint(text, 10, 64)
		if err != nil {
			log.Fatalf("%q is not a stamp", text)
		}
		stamps = append(stamps, stamp)
	}
	clock, err := Open(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	defer clock.Close()

	n := len(stamps)
	if n == 1 {
		t, _ := clock.Convert(stamps[0]) // show looks at the status
		show(t)
		return
	}
	timeNs, boundNs, status := make([]int64, n), make([]int64, n), make([]Status, n)
	clock.ConvertMany(stamps, timeNs, boundNs, status)
	for i := range stamps {
		show(Time{timeNs[i], boundNs[i], status[i]})
	}
}

func show(t Time) {
	if t.Status.HasTime() {
		fmt.Printf("%d +/- %d ns %v\n", t.TimeNs, t.BoundNs, t.Status)
	} else {
		fmt.Println("no time:", t.Status)
	}
}
