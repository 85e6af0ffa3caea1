"""A script for `--faults` to strike, on local hosts or on a job's."""

# One body for both backends. It reports how each of host 1's three steps ended, and how long
# that took, and then whether host 0 still answers.
STEPS = """
    import json, sys, time
    from monarch import config
    from monarch.actor import Actor, ActorError, SupervisionError, endpoint, proc_mesh

    class Stepper(Actor):
        steps = 0

        @endpoint
        def step(self):
            time.sleep(0.02)
            self.steps += 1
            return self.steps

    def attempt(actor):
        start = time.monotonic()
        try:
            outcome = actor.step.call_one().get()
        except SupervisionError:
            outcome = "lost"
        except ActorError as error:
            outcome = type(error.exception).__name__
        return outcome, time.monotonic() - start

    config.configure(host_liveness_timeout=sys.argv[1], stop_timeout="1s")
    mesh = proc_mesh(hosts=2, gpus=1).spawn("steppers", Stepper)
    print(json.dumps([attempt(mesh.slice(hosts=host)) for host in (1, 1, 1, 0)]))
"""
