import torch
from torch._inductor.async_compile import AsyncCompile

from eqsat_fx.kernels.cpu.together import Together

HEAD = '#include <torch/csrc/inductor/cpp_prefix.h>\nextern "C" void kernel'
FILL = HEAD + "(float* x, const int64_t n) { for (int i = 0; i < n; i++) x[i] = 7; }"
ADD = HEAD + "(const float* a, const int64_t* b, double* c) { c[0] = a[0] + b[0]; }"


def test_kernels_of_any_arguments_share_a_library():
    compiler, built = AsyncCompile(), []
    build = compiler.cpp_pybinding
    compiler.cpp_pybinding = lambda *given: built.append(given) or build(*given)
    together = Together(compiler, threads=1)
    scope = {
        "fill": together.cpp_pybinding(["float*", "int64_t"], FILL),
        "add": together.cpp_pybinding(["const float*", "const int64_t*", "double*"], ADD),
        "again": together.cpp_pybinding(["float*", "int64_t"], FILL),
    }
    together.wait(scope)
    x, total = torch.zeros(4), torch.zeros(1, dtype=torch.float64)
    scope["fill"](x, 3)
    scope["add"](x, torch.tensor([2]), total)
    assert (x.tolist(), total.item(), len(built)) == ([7, 7, 7, 0], 9, 1)
    assert scope.keys() == {"fill", "add", "again"}
