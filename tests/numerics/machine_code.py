"""Finds multiply-adds in a kernel's machine code that its source did not ask for.

For Blackwell, the assembler of Triton 3.6 fuses packed multiplications and additions although it is told not
to. The sum is then rounded once, where the reference and other GPUs round twice.
"""

import re
import subprocess
import tempfile

import triton

_LISTING = re.compile(r'File ".nv_debug_ptx_txt", line (\d+)|\*/\s+(?:@\S+ )?([FDH]FMA2?)\S* ([^;]*);')
_ARCHITECTURE_IN_HEADER = 0x31
_ASKED_APART = re.compile(r"(@\S+\s+)?(add|sub|mul)\.(r[nzmp]\.)?(ftz\.)?b?f\d")


def unasked_fusions(kernel):
    """Each such instruction, with the PTX that it came from."""
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(_as_sm_100(kernel.asm["cubin"]))
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--print-line-info-ptx", file.name]
        listing = _LISTING.findall(subprocess.check_output(command, text=True))
    assert any(line for line, _, _ in listing), f"{kernel.name} was compiled without line numbers"
    ptx, found, source = kernel.asm["ptx"].splitlines(), [], ""
    for line, name, operands in listing:
        if line:
            source = ptx[int(line) - 1].strip()
        elif _ASKED_APART.match(source) and not _is_one_operation(operands):
            found.append(f"{name} {operands} from {source}")
    if kernel.metadata.enable_fp_fusion:  # then the compiler before the assembler may have fused too
        found += re.findall(r"fma\.\w+\.f32.*", kernel.asm["ptx"])
    return found


def _as_sm_100(cubin):
    """Triton 3.6's disassembler does not know sm_103, whose instructions are encoded as those of sm_100."""
    at = _ARCHITECTURE_IN_HEADER
    return cubin[:at] + bytes([100]) + cubin[at + 1 :] if cubin[at] == 103 else cubin


def _is_one_operation(operands):
    """The assembler also writes a lone product as a·b + 0, and a lone sum as a·1 + b."""
    _, *factors, addend = (operand.strip().lstrip("-") for operand in operands.split(","))
    return addend.startswith("RZ") or "1" in factors
