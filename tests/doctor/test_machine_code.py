"""These tests feed made-up SASS listings to the check for spills and for the wgmma race."""

import pytest

from outrider.doctor.full import machine_code

FROM_REGISTERS = "HGMMA.64x128x16.F32.BF16 R24, R92, gdesc[UR4], R24"
FROM_MEMORY = "HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24"
COMMIT = ", gsb0"


def wait_for_all_but(count):
    return f"WARPGROUP.DEPBAR.LE gsb0, {count:#x}"


def listing(*loop, stack=0):
    """Returns the listing of a kernel with one loop, after which it waits for every wgmma."""
    code = ["MOV R1, R2", *loop, "@!P0 BRA 0x10", wait_for_all_but(0), "EXIT"]
    lines = [f"  /*{16 * index:04x}*/   {text} ;   /* 0x000fe20000000f00 */" for index, text in enumerate(code)]
    return "\n".join([f"  REG:128 STACK:{stack} SHARED:1024 LOCAL:0", *lines])


@pytest.mark.parametrize(
    ("loop", "has_race"),
    [
        ([FROM_REGISTERS + COMMIT, wait_for_all_but(1)], True),
        ([FROM_REGISTERS, FROM_MEMORY + COMMIT, wait_for_all_but(1)], True),
        ([FROM_REGISTERS + COMMIT, FROM_MEMORY + COMMIT, wait_for_all_but(3)], True),
        ([wait_for_all_but(0), FROM_REGISTERS + COMMIT], True),
        ([FROM_REGISTERS, wait_for_all_but(0)], True),
        ([FROM_REGISTERS + COMMIT, wait_for_all_but(0)], False),
        ([FROM_REGISTERS + COMMIT, FROM_MEMORY + COMMIT, wait_for_all_but(1)], False),
        ([FROM_MEMORY + COMMIT, wait_for_all_but(1)], False),
    ],
)
def test_only_a_register_operand_in_flight_at_a_loops_end_is_a_race(loop, has_race):
    kernel = machine_code.inspect("kernel", "key", 0, listing(*loop))
    assert kernel.uses_tensor_cores and kernel.has_wgmma_race == has_race == (kernel.fault is not None)


def test_spills_above_the_limit_are_a_fault():
    assert machine_code.inspect("kernel", "key", 0, listing(stack=128)).fault is None
    assert "spills 136 bytes" in machine_code.inspect("kernel", "key", 0, listing(stack=136)).fault


def test_a_listing_in_another_form_is_not_taken_for_a_clean_one():
    with pytest.raises(ValueError, match="not in the expected form"):
        machine_code.inspect("kernel", "key", 0, "REG:128 STACK:0")
