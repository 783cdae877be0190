"""Tests that the shortcuts through TVM's import leave TVM as a plain import does."""

import subprocess
import sys

_DESCRIBE = """
import tvm, tvm_ffi
from tvm.ir import Op
print(tvm_ffi.registry.list_global_func_names.__module__, type(tvm.ir._ffi_api.GetOp))
for name in sorted(x for x in sys.modules if x.endswith("_ffi_api") and "disco" not in x):
    print(name, dir(sys.modules[name]))
print([(x, Op.get(x).get_attr("TScriptPrinterName")) for x in sorted(Op.list_op_names())])
"""


def describe(start):
    command = [sys.executable, "-c", f"import sys; {start}{_DESCRIBE}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_tvm_has_the_same_functions_and_operators():
    quick = describe("from tessera_tvm.base.tvm_import import import_tvm; import_tvm()")
    assert "tvm.relax._ffi_api" in quick
    assert quick == describe("sys.modules['torch'] = None")


_COUNT_EXCEPTIONS = """
import sys
def watch(frame, event, argument):
    if event == "exception" and hasattr(argument[1], "__tvm_ffi_error__"):
        print(argument[1])
    return watch
from tessera_tvm.base.tvm_import import import_tvm
sys.settrace(watch)
import_tvm()
print("done")
"""


def test_no_exception_comes_from_cpp():
    command = [sys.executable, "-c", _COUNT_EXCEPTIONS]
    assert subprocess.check_output(command, text=True) == "done\n"
