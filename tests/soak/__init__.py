"""Wears a real job down, looking for a hang, a loss, a double, an orphan or a leak.

`make soak` runs it. It needs Linux, and about 10 GiB of memory for the default payload.

| `wear`     | The phases that repeat one thing: spawning, stopping, calling, a huge payload  |
| `chaos`    | The phase that plays a `schedule` of kills, freezes, forks and signals         |
| `parties`  | What each process does in a round of chaos, with its `traffic` and its `forks` |
| `evidence` | What the processes of that phase tell each other without using Monarch         |
| `measure`  | Growth and orphans, for all phases                                             |
| `watchdog` | The parent process, which turns a hang into a failure and cleans up            |

Thousands of fresh procs import `parties`, so it and what it imports must stay light.
"""
