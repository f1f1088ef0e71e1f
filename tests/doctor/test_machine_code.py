import pytest

from outrider.doctor.full import machine_code

FROM_REGISTERS = "HGMMA.64x128x16.F32.BF16 R24, R92, gdesc[UR4], R24"
FROM_MEMORY = "HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24"
COMMIT = ", gsb0"


def leave(count):
    return f"WARPGROUP.DEPBAR.LE gsb0, {count:#x}"


def listing(*loop, stack=0):
    """A kernel with one loop, after which everything is waited for."""
    code = ["MOV R1, R2", *loop, "@!P0 BRA 0x10", leave(0), "EXIT"]
    lines = [f"  /*{16 * index:04x}*/   {text} ;   /* 0x000fe20000000f00 */" for index, text in enumerate(code)]
    return "\n".join([f"  REG:128 STACK:{stack} SHARED:1024 LOCAL:0", *lines])


@pytest.mark.parametrize(
    ("loop", "has_race"),
    [
        ([FROM_REGISTERS + COMMIT, leave(1)], True),
        ([FROM_REGISTERS, FROM_MEMORY + COMMIT, leave(1)], True),
        ([FROM_REGISTERS + COMMIT, FROM_MEMORY + COMMIT, leave(3)], True),
        ([leave(0), FROM_REGISTERS + COMMIT], True),
        ([FROM_REGISTERS, leave(0)], True),
        ([FROM_REGISTERS + COMMIT, leave(0)], False),
        ([FROM_REGISTERS + COMMIT, FROM_MEMORY + COMMIT, leave(1)], False),
        ([FROM_MEMORY + COMMIT, leave(1)], False),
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
