"""`Simulation(isolation="process")`: each simulated proc lives in a real process of its own.

The controller's process keeps all that is shared: the clock, events, network, meetings, stores,
faults and trace. A proc's process has its runtime, its carriers and its own copy of the stand-ins.
The two call each other's objects through a `channel`, and a caller always waits for the answer. So
one process runs at a time, and the order of events is what it would be in a single process.

`process` is the controller's hold on one such process, `inside` is what runs there, and `template`
forks it with the libraries already imported.
"""
