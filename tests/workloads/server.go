// Go's goroutines change threads, and their stacks move as they grow.
package main

import (
	"fmt"
	"os"
	"sync"
	"time"
)

// Server has a method to probe.
type Server struct{ served int }

//go:noinline
func grow(depth int) int {
	var padding [128]int
	if depth == 0 {
		return 0
	}
	padding[depth%128] = grow(depth - 1)
	return padding[depth%128] + 1
}

//go:noinline
func work(id int) int {
	depth := grow(200 + id)
	time.Sleep(10 * time.Millisecond)
	return depth
}

// ServeHTTP takes as long as it is told to.
//
//go:noinline
func (server *Server) ServeHTTP(wait time.Duration) {
	time.Sleep(wait)
	server.served++
}

func workTogether(goroutines int) {
	var group sync.WaitGroup
	for id := 0; id < goroutines; id++ {
		group.Add(1)
		go func(id int) {
			defer group.Done()
			work(id)
		}(id)
	}
	group.Wait()
}

//go:noinline
func crunch(wait time.Duration) (turns int) {
	for began := time.Now(); time.Since(began) < wait; {
		for turn := 0; turn < 10000; turn++ {
			turns += turn ^ turns
		}
	}
	return turns
}

//go:noinline
func awaitReply(replies chan int) int { return <-replies }

// roam computes and then waits, and its thread has other work meanwhile.
//
//go:noinline
func roam(computing, waiting time.Duration) int {
	replies := make(chan int)
	time.Sleep(time.Millisecond)
	turns := crunch(computing)
	go func() { replies <- bystander(waiting) }()
	return turns + awaitReply(replies)
}

//go:noinline
func bystander(wait time.Duration) int { return crunch(wait) + 1 }

func main() {
	switch os.Args[1] {
	case "goroutines":
		workTogether(100)
	case "few":
		workTogether(4)
	case "roams":
		roam(300*time.Millisecond, 100*time.Millisecond)
		roam(100*time.Millisecond, 300*time.Millisecond)
	case "serves":
		server := &Server{}
		began := time.Now()
		server.ServeHTTP(500 * time.Millisecond)
		fmt.Println("near", time.Since(began).Nanoseconds())
		server.ServeHTTP(3 * time.Second)
	}
	fmt.Println("done")
}
