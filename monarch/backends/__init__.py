"""The real backend: sockets, threads and processes. It is private; docs/architecture.md is its map.

Like the runtime it is divided into rooms. Each imports only from those below it, and code outside
a room uses only what the room's `__init__` exports.

    programs   what each kind of process runs: the controller, a host and a proc
    injection  `monarch run --faults`
    node       `RealBackend`, which puts the rooms below behind the runtime's seam
    workers    the daemon that lends a machine, and attaching to it
    control    the server through which commands reach a running controller
    hosts      starting a host, and forking its procs
    net        listening, dialling and heartbeats
    trust      tokens, the handshake and TLS
    system     the I/O loop, and what the operating system offers
"""
