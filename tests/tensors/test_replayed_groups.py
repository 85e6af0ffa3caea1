import pytest
import torch
import torch.distributed as dist

import monarch

from .support import like_first, ranks, refused, values


@monarch.remote(propagate=like_first)
def total(x, group):
    x = x.clone()
    dist.all_reduce(x, group=group)
    return x


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_replay_refuses_a_group_that_has_been_dropped(mesh, is_argument):
    x, group = ranks(mesh), mesh.process_group("gpus")
    function = monarch.compile(lambda x, group=group: total(x, group), verify=False)
    arguments = (x, group) if is_argument else (x,)
    for _ in range(2):
        assert values(function(*arguments)) == [1, 1, 5, 5]
    group.drop()
    with refused(TypeError, "DROPPED"):
        function(*arguments)


@pytest.mark.parametrize("drops", [False, True])
def test_a_function_may_make_its_own_group(mesh, drops):
    @monarch.compile
    def function(x):
        group = mesh.process_group("gpus")
        result = total(x, group)
        if drops:
            group.drop()
        return result

    for n in range(4):
        assert values(function(torch.ones(()) * n)) == [2 * n] * 4
