"""Compiles recorded launches for a GPU that is not there, and finds faults in the result. Unset TRITON_INTERPRET."""

import io
import re
import subprocess
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import networkx
import triton
from triton.backends.nvidia.compiler import get_ptxas

from turnout.device import Gpu
from turnout.dryrun.worker import AbsentGpu

GPUS = {
    gpu.capability: gpu
    for gpu in (
        Gpu("A100", 80, 108, 166912),
        Gpu("RTX 3090", 86, 82, 101376),
        Gpu("RTX 4090", 89, 128, 101376),
        Gpu("H100", 90, 132, 232448),
        Gpu("B200", 100, 148, 232448),
        Gpu("RTX 5090", 120, 170, 101376),
    )
}
B300 = GPUS[100]._replace(name="B300", capability=103)  # it has the B200's tiles, so it is left out of the surveys


def compile_for(launch, gpu):
    triton.runtime.driver.set_active(AbsentGpu(gpu.capability))
    return launch.compile()


def argument(launch, name):
    return launch.args[launch.kernel.arg_names.index(name)]


def faults(launch, gpu):
    """What would stop a kernel from starting, or quietly cost it much of its speed."""
    with triton.knobs.nvidia.scope(), redirect_stdout(io.StringIO()) as log:
        triton.knobs.nvidia.dump_ptxas_log = True
        kernel = compile_for(launch, gpu)
    found = []
    if kernel.metadata.shared > gpu.shared_bytes:
        found.append(f"needs {kernel.metadata.shared} bytes of shared memory, of {gpu.shared_bytes}")
    loops = main_loops(kernel) if stack_bytes(kernel) else []  # disassembling takes as long as compiling
    if spills := [opcode for loop in loops for opcode in loop if opcode.startswith(("LDL", "STL"))]:
        found.append(f"spills in a main loop ({len(spills)} loads and stores)")
    if "wgmma" in kernel.asm["ptx"] and (note := re.search(r"C751[0-5]\b.*", log.getvalue() or assemble(kernel))):
        found.append(f"has serialised wgmma ({note[0]})")
    return found


def stack_bytes(kernel):
    return int(re.search(r"STACK:(\d+)", cuobjdump(kernel, "-res-usage"))[1])


def stores_to_shared(launch, gpu):
    """Whether a main loop writes registers to shared memory."""
    return any(opcode.startswith("STS") for loop in main_loops(compile_for(launch, gpu)) for opcode in loop)


def assemble(kernel):
    """The notes of ptxas, which Triton's cache does not keep."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [get_ptxas(90).path, "-v", "-arch=sm_90a", "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def main_loops(kernel):
    """The opcodes of each loop that holds an MMA instruction, and no other such loop."""
    code = instructions(kernel)
    opcodes = {address: re.sub(r"^@\S+ ", "", text).split()[0] for address, text in code.items()}
    products = {address for address, opcode in opcodes.items() if "MMA" in opcode.split(".")[0]}
    return [[opcodes[address] for address in sorted(loop)] for loop in loops_around(products, control_flow(code))]


def control_flow(code):
    """Addresses cannot tell what is in a loop: waits on barriers lie at the end of the kernel, and branch back."""
    graph = networkx.DiGraph()
    for address, text in code.items():
        if branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text):
            graph.add_edge(address, int(branch[1], 16))
        if not re.fullmatch(r"EXIT|BRA(\.U)? 0x\w+|(BRX|RET).*", text):
            graph.add_edge(address, address + 16)
    return graph


def loops_around(wanted, graph):
    loops = []
    for loop in networkx.strongly_connected_components(graph):
        if len(loop) > 1 and wanted & loop:
            entries = [at for at in loop if not loop.issuperset(graph.predecessors(at))] or [min(loop)]
            inner = loops_around(wanted, graph.subgraph(loop - {min(entries)}).copy())
            loops += inner or [loop]
    return loops


def instructions(kernel):
    """Each instruction's text, by its address."""
    found = re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", cuobjdump(kernel, "-sass"), re.MULTILINE)
    return {int(address, 16): text for address, text in found}


def cuobjdump(kernel, flag):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, cubin], text=True)
