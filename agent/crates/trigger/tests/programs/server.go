// Go names, its register convention, and the prologue that grows the stack.
package main

import "os"

// Server counts what it serves.
type Server struct{ served int }

// ServeHTTP recurses, so that it needs a stack check.
//
//go:noinline
func (s *Server) ServeHTTP(path string, depth int32) int16 {
	if depth > 0 {
		s.served += int(s.ServeHTTP(path, depth-1))
	}
	return int16(len(path))
}

//go:noinline
func recovers(index int) (value string) {
	defer func() { _ = recover() }()
	return os.Args[index]
}

//go:noinline
func cold() { os.Exit(0) }

func main() {
	new(Server).ServeHTTP(recovers(3), 2)
	cold()
}
