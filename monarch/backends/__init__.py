"""The real backend: sockets, threads and processes. Internal."""
