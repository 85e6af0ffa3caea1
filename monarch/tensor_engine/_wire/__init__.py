"""What a controller and its ranks both know: the engine's wire format.

`commands` has every message. Inside those, a `layout` is a tensor's form, and a `kernel` is an aten
op with its arguments fixed. `trees` describes a function's result. Ranks run whatever is defined
here, so both ends must have the same version of it.

Threads: any. Nothing here changes once it has been sent.

Lock: none is needed. `kernel` has one of its own, held while an op runs under a default dtype that
is not the proc's.
"""
