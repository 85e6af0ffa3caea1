"""Each misuse raises one TypeError, with a tag for each bad argument, before anything is sent."""

import operator

import pytest
import torch

import monarch

from .support import like_first, local, refused, value

add = monarch.remote(lambda a, b: a + b, propagate=like_first)
USES = {
    "function": torch.add,
    "method": lambda a, b: a.mul(b),
    "plus": operator.add,
    "reflected": lambda a, b: b - a,
    "in place": operator.iadd,
    "matmul": operator.matmul,
    "compare": operator.eq,
    "power": operator.pow,
    "list": lambda a, b: torch.cat([a, b]),
    "remote": add,
    "fetch": lambda a, b: monarch.fetch_shard([a, b]),
    "reduce": lambda a, b: a.reduce("gpus", out=b),
}


def bad_tensor(tag, mesh):
    """Also returns what must stay alive."""
    place = {
        "LOCAL_TENSOR": monarch.no_mesh,
        "WRONG_MESH": mesh.rename(hosts="nodes"),
        "WRONG_STREAM": monarch.Stream("other"),
    }
    with place.get(tag, mesh).activate():
        tensor = torch.ones(2)
    if tag == "DROPPED":
        tensor.drop()
    lent = monarch.Stream("other").borrow(tensor, mutable=True) if tag == "BORROWED" else None
    return tensor, lent


@pytest.mark.parametrize(
    "tag", ["LOCAL_TENSOR", "WRONG_MESH", "WRONG_STREAM", "DROPPED", "BORROWED"]
)
def test_every_way_of_using_it_keeps_the_tag(mesh, tag):
    good = torch.ones(2)
    bad, lent = bad_tensor(tag, mesh)
    for name, use in USES.items():
        use(torch.ones(2), torch.ones(2))  # so that whatever is cached, is
        with refused(TypeError) as caught:
            use(good, bad)
        assert tag in str(caught.value) or (name, tag) == ("reflected", "WRONG_MESH"), name
    assert value(good) == [1, 1]
    if lent:
        lent[1].drop()


def test_one_error_shows_the_call_and_each_bad_argument(mesh):
    good = torch.ones(2)
    dropped, ordinary = bad_tensor("DROPPED", mesh)[0], bad_tensor("LOCAL_TENSOR", mesh)[0]
    with refused(TypeError, r"addcmul.*\(<[^>]*>, <[^>]*> DROPPED, <[^>]*> LOCAL_TENSOR\)"):
        torch.addcmul(good, dropped, ordinary)


def test_an_op_on_local_tensors_alone_is_refused_too(mesh):
    with local():
        x = torch.ones(2)
    for use in (lambda: -x, x.sum):
        with refused(TypeError, "LOCAL_TENSOR"):
            use()
    # An ordinary tensor's operators replace the error with Python's own.
    with pytest.warns(UserWarning, match="LOCAL_TENSOR"), refused(TypeError):
        x + 1


def test_dropped_and_borrowed_show_where(mesh):
    x, y = torch.ones(2), torch.ones(2)
    x.drop()  # the drop site
    with refused(TypeError, "the drop site"):
        x + 1
    _, borrow = monarch.Stream("other").borrow(y, mutable=True)  # the borrow site
    with borrow, refused(TypeError, "the borrow site"):
        y + 1


def test_drop_is_idempotent_and_takes_every_alias(mesh):
    x = torch.ones(20)
    view, detached, later = x[1:], x.detach(), x + 1
    view.drop()
    view.drop()
    x.drop()
    for alias in (x, view, detached):
        assert alias.dropped
        for use in (alias.sum, lambda t=alias: t.to_mesh(mesh), lambda t=alias: t.view(-1)):
            with refused(TypeError, "DROPPED"):
                use()
    assert value(later) == [2] * 20


def test_every_kind_of_write_is_refused_during_a_borrow(mesh):
    x, other = torch.ones(2), torch.ones(2)
    bump = monarch.remote(lambda t: t.add_(1), propagate=lambda t: t.add_(1))
    writes = [x.zero_, x[0].zero_, lambda: operator.iadd(x, 1), lambda: x.reduce_("gpus")]
    writes += [lambda: torch.neg(other, out=x), lambda: torch._foreach_add_([other, x], 1)]
    writes += [lambda: bump(x), lambda: bump.call(x), lambda: other.reduce("gpus", out=x)]
    _, borrow = monarch.Stream("other").borrow(x)
    with borrow:
        for write in writes:
            with refused(TypeError, "MUTATING_BORROW"):
                write()
    assert value(x) == [1, 1]


def test_no_gradient_crosses_ranks_or_a_compiled_function(mesh):
    x = torch.ones(2, requires_grad=True)
    uses = [lambda: x.reduce("gpus"), lambda: x.reduce_("gpus"), lambda: x.to_mesh(mesh)]
    uses += [lambda: x.slice_mesh(gpus=0).to_mesh(mesh), lambda: monarch.compile(torch.neg)(x)]
    for use in uses:
        with refused(TypeError, "REQUIRES_GRAD"):
            use()
        with torch.no_grad():
            assert not use().requires_grad
    with refused(TypeError, "REQUIRES_GRAD"):
        monarch.compile(lambda: x * 2)()


def test_an_operator_still_defers_to_the_other_operand(mesh):
    class Other:
        def __radd__(self, tensor):
            return "mine"

    assert torch.ones(1) + Other() == "mine"
