"""Small programs end alike on Meta's Monarch and on ours, or the migration page says otherwise."""

import pytest
from black_box import PAGE, run

PROGRAMS = ["calling", "failing", "libraries"]
# For each case that differs: Meta's outcome, ours, and the row of the migration page that says so.
DIFFERENT = {
    "sync_and_async_in_one_class": (
        "raises ValueError",
        "ran",
        "Sync and async endpoints in one class",
    ),
    "hosts_of_a_proc_mesh": (
        [{}, "raises NotImplementedError"],
        [{"hosts": 1}, {"hosts": 1}],
        "`ProcMesh.host_mesh`",
    ),
    "the_mesh_of_a_failure": (False, True, "`MeshFailure.mesh`"),
    "an_unknown_setting": ("raises ValueError", "stored", "An unknown [setting](configuration.md)"),
    "rdma_into_a_short_destination": (
        "raises ValueError",
        [0, 1],
        "`read_into` a shorter destination",
    ),
    "an_empty_rdma_buffer": ("raises ValueError", 0, "An empty `RDMABuffer`"),
}


@pytest.mark.parametrize("world", ["sim", "real"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_ends_alike(program, world):
    theirs, ours = (run(it, f"programs/{program}.py") for it in ("meta", world))
    assert theirs
    differing = {case: (theirs[case], ours[case]) for case in theirs if theirs[case] != ours[case]}
    assert differing == {case: it[:2] for case, it in DIFFERENT.items() if case in theirs}
    # A case that is itself broken would fail alike on both.
    broken = [case for case, it in ours.items() if str(it).startswith("raises")]
    assert broken == []


def test_the_page_has_each_difference():
    cases = {case for program in PROGRAMS for case in run("meta", f"programs/{program}.py")}
    assert DIFFERENT.keys() <= cases
    assert [row for *_, row in DIFFERENT.values() if f"\n| {row} |" not in PAGE.read_text()] == []
