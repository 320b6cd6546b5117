"""Builds mmext with its CUDA back end compiled for the host, and runs tests on that build.

In it, CPU tensors take the path that CUDA tensors take in a real build: the same checks, buffers,
launches and `__global__` functions. The kernels run under AddressSanitizer and UBSan.
"""

import os
import re
import subprocess
from pathlib import Path

from mmext.ops.build import compiler
from mmext.ops.build.processes import run_together
from tests.support.forking import ForkServer

ROOT = Path(__file__).parents[2]
SHIM = Path(__file__).with_name("shim")
SANITIZED = (
    "-O1",
    "-g1",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
    "-fno-strict-aliasing",
    "-Wno-unknown-pragmas",
    f"-I{SHIM}",
)


def run_compiler(*arguments):
    command = [*compiler.find_compiler(), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class HostBuild:
    def __init__(self, folder, changeable):
        """``changeable`` names the operators that may get a fault."""
        self.folder = folder
        entries, *cpu, _ = compiler.units(cuda=True)
        # The CPU kernels are there to link. Few operators call them in this build.
        sources = {f"cpu{i}": (unit.files(), (*unit.flags, "-O0")) for i, unit in enumerate(cpu)}
        sources["entries"] = (entries.files(), (*entries.flags, "-O0", "-DMMEXT_CUDA_ON_HOST"))
        # As in a real build, kernels are compiled together, so that their headers are read once.
        kernels = {
            path.parent.name: path for path in sorted(compiler.source_folder().glob("*/*.cu"))
        }
        sources |= {name: ([kernels.pop(name)], SANITIZED) for name in changeable}
        sources["kernels"] = ([*kernels.values()], SANITIZED)
        self.objects = self._compile(sources)
        scheduler = folder / "scheduler.o"
        flags = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fcf-protection=none"]
        run_compiler(*flags, "-c", SHIM / "scheduler.cpp", "-o", scheduler)
        self.objects["scheduler"] = scheduler
        self.library = self._link("whole", self.objects)
        runtimes = ["libasan.so", "libubsan.so", "libstdc++.so"]
        self._environment = {
            **{name: value for name, value in os.environ.items() if name != "MMEXT_MEND"},
            "LD_PRELOAD": " ".join(run_compiler(f"-print-file-name={name}") for name in runtimes),
            # Python frees little at exit, and fibers do not tell the sanitizer about their stacks.
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
            "MMEXT_CACHE": str(folder / "cache"),
            "MMEXT_NO_SELFCHECK": "1",
            "MMEXT_TEST_CUDA_ON_HOST": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        self._server = ForkServer(["pytest", "torch._dynamo", "yapf"], self._environment)

    def close(self):
        self._server.close()

    def _compile(self, sources):
        """``sources`` has the files and the flags for each name. Returns the objects by name."""
        objects = {name: self.folder / f"{name}.o" for name in sources}
        run_together(compiler.compile_job(*sources[name], objects[name]) for name in sources)
        return objects

    def _link(self, name, objects):
        # The sanitizers' functions come from the libraries that the server preloads.
        target = self.folder / f"libmmext-{name}.so"
        compiler.link(list(objects.values()), target)
        return target

    def with_fault(self, operator, right, wrong):
        """A build in which one piece of an operator's kernels is replaced."""
        text = (compiler.source_folder() / operator / "cuda.cu").read_text()
        assert text.count(right) == 1, f"{right!r} is no longer in {operator}/cuda.cu just once"
        source = self.folder / "faulty.cu"
        source.write_text(text.replace(right, wrong))
        assert operator in self.objects, f"{operator} is not among the changeable operators"
        (fault,) = self._compile({"fault": ([source], SANITIZED)}).values()
        return self._link("faulty", {**self.objects, operator: fault})

    def run(self, library, *options, **environment):
        """Run pytest on a build. Returns its exit status, the tests that passed, and its output."""
        return self.run_together(library, [options], **environment)[0]

    def run_together(self, library, option_lists, **environment):
        """As ``run``, with a process for each list of options."""
        code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
        # A sanitizer's report goes to the real stderr, which pytest's usual capture would swallow.
        words = ("-c", code, "-q", "-x", "--capture=sys", "-p", "no:cacheprovider")
        environment = self._environment | environment | {"MMEXT_LIBRARY": str(library)}
        programs = [((*words, *rest), environment) for rest in option_lists]
        results = []
        for status, output in self._server.run(*programs, cwd=ROOT):
            passed = re.search(r"(\d+) passed", output)
            results.append((status, int(passed[1]) if passed else 0, output))
        return results
