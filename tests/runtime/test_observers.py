"""A node can have any number of observers."""

import pytest
from lifecycle.actors import Worker

from monarch.runtime.proc import context
from monarch.runtime.seam.observer import Observer, ObserverPair

HOOKS = [name for name in vars(Observer) if not name.startswith("_") and name != "mark"]


class Tagger(Observer):
    def __init__(self):
        self.tags = []

    def sent(self, sender, what, tag):
        self.tags.append(tag or 7)
        return tag or 7

    def answered(self, sender, what, tag):
        self.tags.append(tag)


def test_three_observers_see_one_call_under_one_tag(backend):
    workers = backend.proc_mesh(gpus=1).spawn("workers", Worker)
    taggers = [Tagger(), Tagger(), Tagger()]
    proc = context.running().proc
    for tagger in taggers:
        proc.backend.add_observer(tagger)
    workers.pid.call_one().get()
    with proc.mailbox.lock:  # the reply wakes us before the observers hear of it
        tag = taggers[0].tags[0]
        assert tag and [tagger.tags for tagger in taggers] == [[tag, tag]] * 3


@pytest.mark.parametrize("hook", HOOKS)
def test_every_hook_reaches_both_of_a_pair(hook):
    heard = []
    pair = Observer(), Observer()
    for observer in pair:
        setattr(observer, hook, lambda *_, observer=observer: heard.append(observer))
    count = getattr(Observer, hook).__code__.co_argcount - 1
    getattr(ObserverPair(*pair), hook)(*range(count))
    assert heard in (list(pair), list(reversed(pair)))
