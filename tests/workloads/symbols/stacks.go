// Slow calls of request: in a leaf with no frame, in a system call, and in C.
package main

/*
#include <time.h>

static volatile long sink;

__attribute__((noipa)) static void c_spin(void) {
	for (clock_t end = clock() + CLOCKS_PER_SEC / 10; clock() < end;)
		for (int turn = 0; turn < 50000; turn++) sink += turn;
}

__attribute__((noipa)) static void c_work(void) {
	c_spin();
	sink++;
}
*/
import "C"

import (
	"fmt"
	"os"
	"syscall"
)

var sink int

//go:noinline
func leaf(turns int) {
	for turn := 0; turn < turns; turn++ {
		sink = sink*3 + turn
	}
}

func inlinedStep() {
	leaf(200_000_000) // the call of leaf
}

//go:noinline
func computes() {
	inlinedStep()
}

//go:noinline
func sleeps() {
	left := syscall.NsecToTimespec(100e6)
	for syscall.Nanosleep(&left, &left) != nil {
	}
}

//go:noinline
func callsC() {
	C.c_work()
}

//go:noinline
func request(work func()) {
	work()
}

func main() {
	fmt.Println("ready")
	fmt.Scanln()
	request(map[string]func(){"computes": computes, "sleeps": sleeps, "callsC": callsC}[os.Args[1]])
}
