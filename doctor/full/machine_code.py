"""This module reads a compiled kernel's SASS for faults that a test of its results would seldom or never show."""

import re
from dataclasses import dataclass

# ptxas spills up to 64 bytes of some kernels on purpose, to fit one more program on a multiprocessor. Much more
# means that a tile does not fit the registers. Above 1 KiB, the driver also reserves more memory, and never frees it.
MAX_SPILL_BYTES = 128

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([^;]+);")
_BRANCH = re.compile(r"BRA\b.*\b0x([0-9a-f]+)")
# A wgmma's second operand is a register, or a place in shared memory.
_WGMMA = re.compile(r"\wGMMA\S*\s+R\d+, (R\d+)?")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x([0-9a-f]+)")


@dataclass(frozen=True, slots=True)
class CompiledKernel:
    """The resources that one variant of a Triton kernel uses, and what its machine code shows."""

    name: str
    key: str  # Triton's hash of this variant
    registers: int
    spill_bytes: int  # The spill is measured as the size of each thread's stack.
    shared_bytes: int
    uses_tensor_cores: bool
    has_wgmma_race: bool

    @property
    def fault(self) -> str | None:
        if self.has_wgmma_race:
            return f"{self.name} ends a loop while a wgmma may still be reading its registers"
        if self.spill_bytes > MAX_SPILL_BYTES:
            return f"{self.name} spills {self.spill_bytes} bytes for each thread, above the limit of {MAX_SPILL_BYTES}"
        return None


def _leaves_register_wgmma(instructions: list[str]) -> bool:
    """Returns True if these instructions end with a wgmma in flight that takes an operand from registers."""
    groups: list[bool] = []  # Each committed group in flight has an entry, which is True if the group reads registers.
    reads_registers = False  # This flag says the same of the group that has not been committed yet.
    for instruction in instructions:
        if product := _WGMMA.match(instruction):
            reads_registers |= product[1] is not None
            if "gsb0" in instruction:  # "gsb0" marks the last instruction of a group.
                groups.append(reads_registers)
                reads_registers = False
        elif wait := _WAIT.match(instruction):  # A wait leaves at most the given number of the newest groups in flight.
            groups = groups[max(0, len(groups) - int(wait[1], 16)) :]
    return reads_registers or any(groups)


def has_wgmma_race(sass: str) -> bool:
    """Returns True if any loop ends with a register-operand wgmma in flight.

    The next iteration then overwrites registers that the tensor cores may still read. ptxas before 13.3 allows that.
    """
    code = [(int(address, 16), text.strip()) for address, text in _INSTRUCTION.findall(sass)]
    for end, text in code:
        if (branch := _BRANCH.match(text)) and (start := int(branch[1], 16)) < end:
            body = [instruction for address, instruction in code if start <= address <= end]
            if _leaves_register_wgmma(body):
                return True
    return False


def inspect(name: str, key: str, shared_bytes: int, listing: str) -> CompiledKernel:
    """Parses a kernel's `listing`, which is the output of `cuobjdump --dump-resource-usage --dump-sass`."""
    usage = re.search(r"REG:(\d+) STACK:(\d+)", listing)
    if usage is None or not _INSTRUCTION.search(listing):
        raise ValueError(f"cuobjdump's listing of {name} is not in the expected form")
    uses_tensor_cores = re.search(r"\bHG?MMA\.", listing) is not None
    return CompiledKernel(
        name, key, int(usage[1]), int(usage[2]), shared_bytes, uses_tensor_cores, has_wgmma_race(listing)
    )
