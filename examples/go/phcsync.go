// A Go binding for libphcsync, to copy into your program. It uses cgo and pkg-config.

package main

/*
#cgo pkg-config: libphcsync
#include <phcsync.h>

// These return the answer by value. Passing C a pointer would move it to Go's heap, at every call.
static phcsync_time convert(const phcsync_clock *clock, uint64_t stamp) {
	phcsync_time t;
	phcsync_convert(clock, stamp, &t);
	return t;
}

static phcsync_time convert_unchecked(const phcsync_clock *clock, uint64_t stamp) {
	phcsync_time t;
	phcsync_convert_unchecked(clock, stamp, &t);
	return t;
}
*/
import "C"

import (
	"fmt"
	"syscall"
	"unsafe"
)

// Status says how far an answer can be trusted. As an error, it says why there is no time.
type Status uint8

// Retired means that the clock must be closed and opened again.
const Retired Status = C.PHCSYNC_RETIRED

// HasTime reports whether an answer with this status has a time.
func (s Status) HasTime() bool { return s >= C.PHCSYNC_SETTLED && s <= C.PHCSYNC_STEPPED }
func (s Status) Error() string { return C.GoString(C.phcsync_status_name(C.uint32_t(s))) }

// Time is on CLOCK_REALTIME, and the truth lies within BoundNs of it.
type Time struct {
	TimeNs, BoundNs int64
	Status          Status
}

// Clock may be shared by goroutines, until it is closed.
type Clock struct{ c C.phcsync_clock }

// Open opens a clock by the name that `phcsyncd status` shows.
func Open(name string) (*Clock, error) {
	clock, text := new(Clock), C.CString(name)
	defer C.free(unsafe.Pointer(text))
	if code := C.phcsync_open(&clock.c, nil, text); code != 0 {
		return nil, fmt.Errorf("can't open the clock %q: %w", name, syscall.Errno(-code))
	}
	return clock, nil
}

// Close unmaps the clock. No goroutine may be converting with it.
func (clock *Clock) Close() { C.phcsync_close(&clock.c) }

// Convert returns a stamp's time, or a Status as the error. It checks an answer that is not yet
// final against the system clock, so the bound holds through a step or a slew.
func (clock *Clock) Convert(stamp uint64) (Time, error) {
	return answerOf(C.convert(&clock.c, C.uint64_t(stamp)))
}

// ConvertUnchecked gives the same time with no check. Its bound assumes that the system clock has
// not been stepped or sharply slewed since the daemon last read it.
func (clock *Clock) ConvertUnchecked(stamp uint64) (Time, error) {
	return answerOf(C.convert_unchecked(&clock.c, C.uint64_t(stamp)))
}

func answerOf(t C.phcsync_time) (Time, error) {
	answer := Time{int64(t.time_ns), int64(t.bound_ns), Status(t.status)}
	if !answer.Status.HasTime() {
		return answer, answer.Status
	}
	return answer, nil
}

// ConvertMany fills the three slices, each as long as stamps. It returns how many got no time.
func (clock *Clock) ConvertMany(stamps []uint64, timeNs, boundNs []int64, status []Status) int {
	n := len(stamps)
	if len(timeNs) != n || len(boundNs) != n || len(status) != n {
		panic("phcsync: the slices differ in length")
	}
	if n == 0 {
		return 0
	}
	return int(C.phcsync_convert_many(&clock.c, (*C.uint64_t)(&stamps[0]), C.size_t(n),
		(*C.int64_t)(&timeNs[0]), (*C.int64_t)(&boundNs[0]), (*C.uint8_t)(&status[0])))
}
