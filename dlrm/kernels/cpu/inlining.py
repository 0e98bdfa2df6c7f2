"""A Numba pipeline for functions that only ever run inlined in a kernel.

Numba optimizes every function and makes machine code of it, with all that it calls. A kernel that
nests four deep would pay for that five times. Here only the kernel itself does.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Unoptimized(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> Any:
        self._finalized = True
        self._get_module_for_linking()  # Keeps a copy, which is what callers link.
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # LLVM emits no code for these.
        return super()._finalize_final_module()


class InlineOnly(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Unoptimized(self.state.targetctx.codegen(), function.__name__)
        return super().compile_extra(function)
